"""Model averaging across the ranks, calibration, baselines and experiments."""
