"""The built-in networks, and building any model from its config."""
