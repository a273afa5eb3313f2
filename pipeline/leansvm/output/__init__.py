"""Atomic, resumable outputs on a disk or in a bucket."""
