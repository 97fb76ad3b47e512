"""The training loop. It knows torch.distributed and a Reporter, but not Ray or MLflow."""
