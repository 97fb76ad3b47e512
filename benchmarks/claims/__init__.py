"""SWAG against other methods, each with as much tuning."""
