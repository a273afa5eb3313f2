"""The uncompressed SVM and its solver."""
