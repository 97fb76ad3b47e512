"""The classes for a user's own training loop. They need only torch, NumPy and pyarrow."""
