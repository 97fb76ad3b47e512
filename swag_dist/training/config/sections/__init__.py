"""The sections of a config. The text under each key is its entry in the manual."""
