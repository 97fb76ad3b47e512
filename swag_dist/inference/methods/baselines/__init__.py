"""Methods that run only if `baselines.methods` names their file."""
