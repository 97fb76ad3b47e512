"""The model of text-classifier.yaml, and a script that tokenises a CSV for it.

    python text_classifier.py reviews.csv reviews.npz

The CSV has a column `text` and, for training, a column `label`.
"""

import sys

import numpy as np
import pandas as pd
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


def build(num_classes: int, checkpoint: str = CHECKPOINT) -> nn.Module:
    """swag-dist fills in `num_classes` from the data."""
    return AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=num_classes)


def tokenise(table: str, out: str, checkpoint: str = CHECKPOINT) -> None:
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    tokeniser = AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokeniser(list(rows["text"]), padding=True, truncation=True, max_length=128)
    arrays = {name: np.array(tokens[name]) for name in ("input_ids", "attention_mask")}
    if "label" in rows:
        arrays["y"] = np.array(list(rows["label"]))
    np.savez(out, **arrays)


if __name__ == "__main__":
    tokenise(*sys.argv[1:])
