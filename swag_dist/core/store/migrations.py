"""Turns each older stored form into today's as it is read.

Where old data must also behave as it did, a step sets a field that is named for that behaviour, such as
`tempered_mean`. Other modules read only those fields.

To change a format, raise its `Format`'s version, add a step to `_STEPS`, and keep a fixture of the new
version in `tests/formats/`. A step changes the parsed document in place.
"""

from collections.abc import Callable
from typing import Any

from swag_dist.keys import digest

Document = dict[str, Any]


def _tag_spec(spec: Document) -> None:
    """Before version 3 one class described all data, and `kind` only said how `x` was normalised."""
    if spec.get("text"):
        spec["vocabulary"] = spec["text"].get("vocabulary")
        spec["kind"] = "language" if spec["vocabulary"] else "text"
    elif spec.get("columns") is not None:
        _complete_table(spec)
    elif spec["kind"] != "image":
        spec.update(kind="arrays", as_is=spec["kind"] == "fields")
    elif spec.get("classes") and len(spec.get("target_shape", ())) == 2:
        spec["kind"] = "masks"
    else:
        spec["kind"] = "images" if spec.get("encoded") else "image_arrays"


def _complete_table(spec: Document) -> None:
    spec["kind"] = "table"
    spec["table"] = spec.get("table") or {"encoding": "utf-8", "headerless_columns": None}
    for column, mean in zip(spec["columns"], spec["mean"], strict=True):
        column["pooled"] = column.get("pooled") or []
        column["fill"] = column.get("fill", mean) or 0
    if any(column.get("knots") for column in spec["columns"]):  # their ends are the range
        knots = [column["knots"] or [0.0] for column in spec["columns"]]
        spec.update(
            low=[quantiles[0] for quantiles in knots], high=[quantiles[-1] for quantiles in knots]
        )


def _data_2(index: Document) -> None:
    _tag_spec(index["spec"])
    index.setdefault("warnings", [])
    index.update(remarks=[], allows_folds=False)
    for split in index["splits"].values():
        split.setdefault("fields", {})


def _predictor_1(predictor: Document) -> None:
    for method in predictor["methods"].values():
        method["ensemble"] = {"recipe": method["recipe"], "batchnorm": method["batchnorm"]}
        threshold = method["conformal_threshold"]
        marginal = {"kind": "marginal", "thresholds": [threshold]}
        method["conformal"] = None if threshold is None else marginal


def _predictor_2(predictor: Document) -> None:
    _tag_spec(spec := predictor["spec"])
    if not spec.get("log_target"):
        return
    # The temperature moved such a target's mean, and the stored results and review flags rest on that.
    spec["tempered_mean"] = True
    for method in predictor["methods"].values():
        if method["temperature"] != 1:
            method.setdefault("caveats", []).append(
                "This run's calibration moves its `mean`, often for the worse. `swag-dist evaluate RUN "
                "--replace` mends that."
            )


def _hash_rare_categories(spec: Document) -> None:
    for column in spec.get("made_from", spec).get("columns") or ():
        column["pooled"] = sorted(map(digest, column["pooled"]))


def _data_3(index: Document) -> None:
    _hash_rare_categories(index["spec"])
    index.update(finds_duplicates=True, given=[])


def _predictor_3(predictor: Document) -> None:
    _hash_rare_categories(spec := predictor["spec"])
    if backbone := spec.get("made_from", spec).get("backbone"):
        backbone["pooling"] = "first" if backbone["picture"] else "mean"


def _sweep_1(summary: Document) -> None:
    """It ranked by plain SWAG, with no calibration."""
    summary["advice"] = []
    for row in (*summary["rows"], summary["best"], summary["recommended"], *summary["cost_curve"]):
        row.update(calibrated_nll=row["nll"], calibrated_method=row["method"])


def _sweep_2(summary: Document) -> None:
    summary.update(metric="nll", mode="min")


# By format, and by the version that the step starts from. Other versions only added optional fields.
_STEPS: dict[tuple[str, int], Callable[[Document], None]] = {
    ("data", 2): _data_2,
    ("data", 3): _data_3,
    ("predictor", 1): _predictor_1,
    ("predictor", 2): _predictor_2,
    ("predictor", 3): _predictor_3,
    ("sweep", 1): _sweep_1,
    ("sweep", 2): _sweep_2,
}


def migrate(kind: str, document: Document, stored: int, current: int) -> None:
    """Bring a document from the `stored` version of its format to the `current` one, in place."""
    for version in range(stored, current):
        if step := _STEPS.get((kind, version)):
            step(document)


def migrate_config(tree: Document) -> Document:
    """Turn a stored config into today's form.

    A config has no version. `calibrate` used to write a job's, with a made-up source.
    """
    if tree.get("data") == {"source": "your own loop"}:
        return {
            "made_by": "calibrate",
            "task": tree.get("task"),
            "evaluate": tree.get("evaluate", {}),
        }
    return tree
