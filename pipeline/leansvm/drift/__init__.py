"""The drift check: whether an input follows the model's training distribution."""
