"""What differs between classification, regression and a user's own task."""
