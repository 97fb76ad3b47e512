"""Pretrained encoders, which are either frozen and run once, or fine-tuned under a head."""
