"""Configs, data, models and tasks, and the loop that trains with them. It knows neither Ray nor MLflow."""
