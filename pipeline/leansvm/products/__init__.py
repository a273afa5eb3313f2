"""Satellite products as they are delivered: their files, band metadata and cloud masks."""
