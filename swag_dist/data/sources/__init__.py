"""Readers of raw data, each of which gives `packing.pack` a Source."""
