"""Reading the features of a planned scene, window by window."""
