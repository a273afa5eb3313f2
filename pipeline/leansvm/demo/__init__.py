"""Simulated scenes and jobs, for trying leansvm without any data."""
