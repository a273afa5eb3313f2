"""A trained model: its input schema, its file format, and prediction on data in memory."""
