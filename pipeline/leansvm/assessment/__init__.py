"""Accuracy assessment: metrics, reference samples, and their comparison with predictions."""
