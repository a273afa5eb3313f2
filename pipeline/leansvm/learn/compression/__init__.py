"""Compression of an SVM to a few prototypes."""
