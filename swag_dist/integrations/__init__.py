"""Callbacks for other frameworks' trainers. Each module needs its framework, which is an extra."""
