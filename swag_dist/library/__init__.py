"""For a user's own training loop. `SWAG` and `Posterior` need only torch, NumPy and pyarrow."""
