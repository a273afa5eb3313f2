"""Reading, reprojecting and rasterizing shapes."""
