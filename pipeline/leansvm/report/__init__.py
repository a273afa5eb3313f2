"""The training report, and the quick-look image of a map."""
