"""Turns networks into calibrated predictions. Nothing here knows a config, Ray or MLflow."""
