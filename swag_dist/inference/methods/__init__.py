"""The ways of predicting that a run compares, one file each. `base.py` says how to write one."""
