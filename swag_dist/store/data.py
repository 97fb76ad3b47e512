"""Names the index of packed data, for `data/index.py` and for configs that depend on their data."""

from swag_dist.store.documents import Format

FORMAT = Format("data", 3)
INDEX = "index.json"
