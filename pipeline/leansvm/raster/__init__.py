"""Raster scenes: their files, grids and bands, and the reading of their pixels."""
