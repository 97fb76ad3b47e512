"""Packing data as WebDataset shards, and loading it."""
