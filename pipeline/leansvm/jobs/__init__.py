"""One module for each command, and the Python functions that call them."""
