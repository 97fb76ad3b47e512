"""SWAG itself: the mathematics, its collectives, and the files that hold it."""
