"""How well uncertainty tells unseen kinds of input from the test set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.tasks.risk import auroc

_BINS = 20
_EMPTY_BIN = 1e-7  # keeps the divergence finite


def separation(inside: NDArray[Any], outside: NDArray[Any], top: float | None) -> dict[str, Any]:
    """Compare uncertainties on the two sets, with histograms from 0 to `top`.

    `fpr_at_95_tpr` is the share of outside examples that pass the threshold which 95% of the
    inside ones pass.
    """
    top = top or float(np.quantile(np.concatenate([inside, outside]), 0.99)) or 1.0
    edges = np.linspace(0, top, _BINS + 1)
    p, q = (np.histogram(u.clip(0, top), edges)[0] / len(u) for u in (inside, outside))
    threshold = np.quantile(inside, 0.95, method="inverted_cdf")
    return {
        "auroc": auroc(inside, outside),
        "fpr_at_95_tpr": float((outside <= threshold).mean()),
        "symmetrised_kl": float(((p - q) * np.log((p + _EMPTY_BIN) / (q + _EMPTY_BIN))).sum()),
        "histogram": {"edges": edges.tolist(), "inside": p.tolist(), "outside": q.tolist()},
    }
