"""The options of every command, and the YAML job file that holds them."""
