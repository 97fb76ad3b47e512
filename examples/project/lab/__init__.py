"""A small codebase: its data, model, optimizer and task. Only `task.py` imports swag_dist."""
