"""Tables: from CSV, Parquet and JSONL files to the numbers that a model gets. Start at `kind.py`."""
