"""What to do next with a run: which examples to label, which labels to check, and what has drifted."""
