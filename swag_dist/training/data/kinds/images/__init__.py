"""Images: as arrays, or as files in a folder for each class. Start at `kind.py`."""
