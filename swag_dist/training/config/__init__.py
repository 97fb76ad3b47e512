"""Typed settings. Nothing here imports torch, so that a mistake is named at once."""
