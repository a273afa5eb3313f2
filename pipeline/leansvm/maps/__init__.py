"""Classified maps: prediction by chunk, filters, metadata and the cloud-optimised GeoTIFF."""
