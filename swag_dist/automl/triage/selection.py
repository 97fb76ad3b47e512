"""`select`: the unlabelled examples that are most worth labelling."""

import os
import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from swag_dist.automl.tables import cells
from swag_dist.automl.tables.joining import OWN_POSITION, POSITION
from swag_dist.automl.triage.common import (
    SHOWN,
    Page,
    Progress,
    histogram,
    open_predictor,
    predicted,
    shown_row,
)
from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError
from swag_dist.inference.prediction.output import check_output
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.service.report.page import Gallery
from swag_dist.training.data.duplicates import are_among
from swag_dist.training.data.examples import COPIED, ROW, Examples
from swag_dist.training.data.labels import normalize_label
from swag_dist.training.data.lineage import stored_keys
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.spec import Spec


def _label_names(spec: Spec) -> list[str]:
    return spec.target_names if spec.input_names else ["label"]


def _doubt(frame: pd.DataFrame, spec: Spec) -> NDArray[np.float64]:
    """For classes, 1 minus the margin between the two likeliest. Else the total uncertainty."""
    if spec.task == "classification":
        second, first = np.sort(frame[[f"probability_{label}" for label in spec.classes or ()]], 1)[
            :, -2:
        ].T
        return np.asarray(1 - (first - second))
    if "total_uncertainty" not in frame:
        raise UsageError("This run's task has no uncertainty to choose examples by.")
    return np.asarray(frame["total_uncertainty"])


def select(
    run: str | os.PathLike[str] | Predictor,
    inputs: Any,
    count: int,
    out: str | os.PathLike[str] | None = None,
    *,
    decimal: str | None = None,
    encoding: str | None = None,
    progress: Progress | None = None,
) -> pd.DataFrame:
    """Return the `count` examples whose two likeliest classes are closest, or for numbers the least certain.

    No two are duplicates of one another, and none is a duplicate of a training example. Each has its `row` in
    the input, from 0, its own columns or `file`, and an empty label. Fill that in, and give the file to
    `fit` beside the first one.

    Args:
        run: a run as for `Predictor`, or a `Predictor`.
        inputs: as for `Predictor.predict`.
        out: a CSV or Parquet file to write them to, with a page beside it. One that was changed is never replaced.
        decimal: a table's decimal separator, where it is in doubt.
        encoding: a table's encoding, if it is guessed wrongly.
        progress: is told how many examples are done.
    """
    if count < 1:
        raise UsageError(f"The count should be at least 1, not {count}.")
    predictor = open_predictor(run)
    spec, file = predictor.spec, None if out is None else Location.of(out)
    if file:
        check_output(file, Location.of(inputs if isinstance(inputs, str | os.PathLike) else "."))
        page = Page(file, "select")
        page.check_untouched()
    # Where rows repeat by chance, every row may equal one that has trained.
    seen = None if spec.repeats_by_chance else stored_keys(predictor.stored.folder, "seen")
    if seen is None and not spec.repeats_by_chance:
        warnings.warn(
            "This run doesn't record its training examples, so some may be chosen again.",
            stacklevel=2,
        )
    options = InputOptions(decimal=decimal, encoding=encoding, keeps_all=True)
    best, doubts, known = pd.DataFrame(), [], 0
    for block, frame in predicted(predictor, inputs, options, progress):
        candidates = pd.DataFrame(
            {"doubt": _doubt(frame, spec), "key": spec.keys_of_inputs(block), "row": block[ROW] - 1}
        )
        candidates = candidates.assign(
            **{name: values for name, values in block.items() if name.startswith(COPIED)}
        )
        candidates["has_label"] = _have_labels(block, spec)
        doubts.append(candidates["doubt"].to_numpy(np.float32))
        if seen is not None:
            is_known = are_among(candidates["key"].to_numpy(), seen)
            candidates, known = candidates[~is_known], known + int(is_known.sum())
        candidates = _most_doubtful(candidates, count)
        guesses = frame.get("label", frame.get("mean"))
        candidates["shown"] = pd.Series(
            {
                index: shown_row(predictor, block, index)
                | {"prediction": "" if guesses is None else guesses[index]}
                for index in candidates.index[: 2 * SHOWN]
            },
            dtype=object,
        )
        best = (
            _most_doubtful(pd.concat([best, candidates], ignore_index=True), count)
            if len(best)
            else candidates
        )
    if best.empty:
        raise UsageError(
            "Every example of the input has trained this run, so there is none to label."
        )
    if not best["has_label"].all():
        best = best[~best["has_label"]]
    if len(best) < count:
        warnings.warn(
            f"The input has only {len(best):,} different examples to label.",
            stacklevel=2,
        )
    chosen = _to_label(best, spec)
    if file:
        _write_page(page, chosen, best, np.concatenate(doubts), known, spec)
    return chosen


def _most_doubtful(candidates: pd.DataFrame, count: int) -> pd.DataFrame:
    """Of each set of duplicates, the first. Those that have a label come last."""
    ordered = candidates.drop_duplicates("key").sort_values(
        ["has_label", "doubt"], ascending=[True, False]
    )
    return ordered[:count]


def _is_label(name: str, labels: list[str], spec: Spec) -> bool:
    return normalize_label(name) in map(normalize_label, labels) and name not in spec.input_names


def _have_labels(block: Examples, spec: Spec) -> NDArray[np.bool_]:
    names = [title.removeprefix(COPIED) for title in block if title.startswith(COPIED)]
    found = [name for name in names if _is_label(name, _label_names(spec)[:1], spec)]
    given = block[COPIED + found[0]] if found else [""] * len(block[ROW])
    return np.array([cell.casefold() not in cells.MISSING_VALUES for cell in given])


def _to_label(best: pd.DataFrame, spec: Spec) -> pd.DataFrame:
    labels, columns = _label_names(spec), {POSITION: best["row"]}
    if spec.has_own_row:
        columns[OWN_POSITION] = ""
    for title in (title for title in best if title.startswith(COPIED)):
        name = title.removeprefix(COPIED)
        if not _is_label(name, labels, spec) and (spec.input_names or name == "file"):
            columns[OWN_POSITION if normalize_label(name) == POSITION else name] = best[title]
    return pd.DataFrame(columns | dict.fromkeys(labels, "")).reset_index(drop=True)


def _write_page(
    page: Page,
    chosen: pd.DataFrame,
    best: pd.DataFrame,
    doubts: NDArray[Any],
    known: int,
    spec: Spec,
) -> None:
    measure = (
        "1 − the margin between the two likeliest classes"
        if spec.task == "classification"
        else "total uncertainty"
    )
    first = best.dropna(subset="shown")[:SHOWN]
    examples = [
        example | {"doubt": float(doubt)}
        for example, doubt in zip(first["shown"], first["doubt"], strict=True)
    ]
    picture = histogram(*np.histogram(doubts, 50), measure, best["doubt"].min())
    page.write(
        {},
        [
            (
                "All examples. Those to the right of the line were chosen, but for duplicates.",
                picture,
            )
        ],
        chosen,
        title="What to label",
        verdict=f"{len(best):,} of {len(doubts):,} examples were chosen, as those that the model is least sure of.",
        notes=[f"{known:,} were passed over, as duplicates of training examples."] if known else [],
        gallery=Gallery(
            "The first of them",
            "",
            ["row", "prediction", "doubt"],
            examples,
        ),
    )
