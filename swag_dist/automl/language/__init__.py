"""Text for a causal language model. Start at `kind.py`."""
