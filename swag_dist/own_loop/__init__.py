"""`calibrate`: the job's evaluation, for a model and batches from a user's own training loop."""
