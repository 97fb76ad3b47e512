"""The release's number. It has a file of its own, so that no module need import the whole package."""

__version__ = "0.3.0"
