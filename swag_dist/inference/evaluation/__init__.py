"""Scores the methods on a trained run, and says whether SWAG helped."""
