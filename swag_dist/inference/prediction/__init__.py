"""Predictions with uncertainty from a stored run, without its training data."""
