"""Sweeps that train only where needed: the space, its trials, scoring and the winner."""
