"""From CSV, Parquet and JSONL files to the numbers that a model gets."""
