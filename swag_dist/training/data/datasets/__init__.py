"""A user's own torch Datasets, as a job's data."""
