"""Locations, file systems, and the resolved files that an input consists of."""
