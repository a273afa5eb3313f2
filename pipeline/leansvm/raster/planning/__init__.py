"""Planning a scene from the headers of its files."""
