"""Classification and regression of text, with a Hugging Face encoder. Start at `kind.py`."""
