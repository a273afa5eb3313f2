"""Labels, and the training samples that they select."""
