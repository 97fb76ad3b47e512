"""The trainer's hooks that need predictions: validation, early stopping and distillation."""
