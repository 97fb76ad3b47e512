"""`audit`: a run's own examples, ranked by how likely their label is wrong."""

import os
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import hypergeom
from torch import Tensor

from swag_dist.automl.triage.common import SHOWN, Page, Progress, histogram
from swag_dist.core.posterior.vector import chunks
from swag_dist.core.store.location import Location
from swag_dist.core.store.registry import locate_run, refuse_copies
from swag_dist.errors import UsageError, listing
from swag_dist.inference.calibration.temperature import Temperature
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.inference.evaluation.examples import examples_at, shown
from swag_dist.inference.prediction.output import check_output
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.service.report.page import Gallery
from swag_dist.training.config.stored import open_run
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.lineage import stored_origin
from swag_dist.training.data.module import DataModule
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.regression import Z_95, Regression

COLUMNS = ["label", "suggested", "score", "suspect"]
_BLOCK_EXAMPLES = 8192
_LEAST_RECALL, _CHANCE = 0.25, 0.01
_FAR = 5.0  # standard deviations of a prediction, beyond which a number is suspect


def _of_classes(task: Task, averaged: Tensor, targets: Tensor) -> dict[str, Any]:
    probabilities = averaged[:, :-1]
    confidence, suggested = probabilities.max(1)
    of_label = probabilities.gather(1, targets[:, None])[:, 0]
    return {
        "label": targets,
        "suggested": suggested,
        "score": 1 - of_label,
        "confidence": confidence,
    }


def _of_numbers(task: Task, averaged: Tensor, targets: Tensor) -> dict[str, Any]:
    """The score is in standard deviations, as the 95% interval's end on that side gives them."""
    predicted = task.columns(averaged, None)
    middle, y = predicted.get("median", predicted["mean"]), targets.numpy()
    reach = np.abs(np.where(y > middle, predicted["upper_95"], predicted["lower_95"]) - middle)
    reach = np.maximum(reach, (predicted["upper_95"] - predicted["lower_95"]) / 20)
    return {
        "label": y,
        "suggested": middle,
        "score": Z_95 * np.abs(y - middle) / np.maximum(reach, 1e-12),
    }


def _unknown_classes(found: pd.DataFrame) -> list[int]:
    """Those that the model can't recognise, so that it contradicts their right labels as much as their wrong ones.

    It recognises a class if it predicts it for a fair share of its examples, and for more than of the others.
    """
    unknown, predicted = [], found["suggested"].value_counts()
    for label, suggested in found["suggested"].groupby(found["label"]):
        hits = int((suggested == label).sum())
        by_chance = hypergeom.sf(hits - 1, len(found), predicted.get(label, 0), len(suggested))
        if hits < _LEAST_RECALL * len(suggested) or by_chance > _CHANCE:
            unknown.append(int(label))
    return unknown


def _with_suspects(
    found: pd.DataFrame, classes: list[str] | None, unknown: list[int]
) -> pd.DataFrame:
    """The highest scores are suspect, as many as confident learning counts (Northcutt, Jiang and Chuang 2021).

    It counts a label if another class is as likely as that class is on average for its own examples.
    No label of the `unknown` classes is suspect.
    """
    if classes is None:
        return found.assign(suspect=found["score"] > _FAR)
    usual = (1 - found["score"]).groupby(found["label"]).mean()
    differs = (found["suggested"] != found["label"]) & ~found["label"].isin(unknown)
    wrong = (differs & (found["confidence"] >= found["suggested"].map(usual).fillna(0))).sum()
    names = np.array(classes, object)
    return found.assign(
        suspect=differs
        & (found["score"].where(differs).rank(ascending=False, method="first") <= wrong),
        label=names[found["label"]],
        suggested=names[found["suggested"]],
    )


def _scored(run: StoredModel, data: DataModule, progress: Progress | None) -> pd.DataFrame:
    """Each held-out example, with its `split` and its `index` there."""
    task, method = run.task, run.record.default
    scorer = Scorer(task, partial(data.refresh_batchnorm, forward=task.forward))
    judge, parts = _of_classes if task.spec.classes else _of_numbers, []
    for name in (split for split in ("validation", "test") if split in data.sizes):
        split = data.ordered(name)
        for start, stop in chunks(0, split.examples, _BLOCK_EXAMPLES):
            block = Block(partial(split.batches, start, stop), keep_bytes=2**28)
            if "folds" in split.metadata:
                block.folds = torch.from_numpy(split.metadata["folds"][start:stop])
            (averaged,) = scorer.average(run.ensemble(method), [block])
            averaged = Temperature.of(run.method(method)).apply(task, averaged)
            findings = {
                key: np.asarray(values)
                for key, values in judge(task, averaged, block.targets).items()
            }
            places = {
                "split": name,
                "index": np.arange(start, stop),
                "row": split.metadata["rows"][start:stop],
            }
            parts.append(pd.DataFrame(findings | places))
            if progress:
                progress(sum(map(len, parts)))
    return pd.concat(parts, ignore_index=True)


def _in_files(found: pd.DataFrame, dataset: Dataset) -> tuple[pd.DataFrame, list[str]]:
    """With `row` counted within its `file`, and which of those two a user needs."""
    names, sizes = zip(*dataset.files(), strict=True) if dataset.files else ([""], [0])
    starts = np.cumsum([0, *sizes[:-1]])
    files = starts.searchsorted(found["row"], "right") - 1
    found = found.assign(file=np.array(names, object)[files], row=found["row"] - starts[files])
    if max(sizes) == 1:
        return found, ["file"]
    return found, ["row", "file"] if len(names) > 1 else ["row"]


def audit(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    trust_code: bool = False,
    device: str = "cpu",
    progress: Progress | None = None,
) -> pd.DataFrame:
    """Return the run's examples, those whose label is likeliest to be wrong first. It needs the run's data.

    Each is judged by networks that never trained on it. With folds that is every example; otherwise only the
    held-out ones, and it warns. Each has its `row` in your file, from 0, or its `file`, and then `label`,
    `suggested`, `score` and `suspect`.

    Args:
        run: a run's folder or URI. `trust_code` and `device` are as for `Predictor`.
        out: a CSV or Parquet file to write them to, with a page beside it.
        progress: is told how many examples are done.
    """
    if file := None if out is None else Location.of(out):
        check_output(file, Location.of("."))
        page = Page(file, "audit")
        page.check_untouched()
    refuse_copies(str(run), "audit")
    config = open_run(folder := locate_run(run).uri)[1]
    opened = StoredModel(folder, trust_code=trust_code, device=device)
    if not isinstance(opened.task, Classification | Regression) or opened.spec.places > 1:
        raise UsageError(
            f"audit needs one class or one number an example, which this isn't: {opened.spec.description()}."
        )
    dataset = prepare_data(config, run=opened.folder)
    data = ShardDataModule(config, dataset, opened.preprocess.device)
    if (origin := stored_origin(opened.folder)) and origin["data.source"] != data.content_tag:
        raise UsageError(
            f"{config.data.source} isn't the data that {opened.folder.root} was trained on."
        )
    raw, held_out = dataset.raw or dataset, dataset.splits.keys() & {"validation", "test"}
    if not held_out:
        raise UsageError("Every example has trained this run. Train it with swag.mode=folds.")
    if any("rows" not in dataset.splits[name].metadata for name in held_out):
        raise UsageError(
            "This run's data doesn't record where each example came from. Pack it and train again."
        )
    found = _scored(opened, data, progress)
    classes = opened.spec.classes
    unknown = _unknown_classes(found) if classes else []
    found = _with_suspects(found, classes, unknown).sort_values(
        "score", ascending=False, kind="stable"
    )
    found, places = _in_files(found, raw)
    total = len(
        np.unique(
            np.concatenate([split.metadata.get("rows", []) for split in dataset.splits.values()])
        )
    )
    notes = []
    if len(found) < total:
        why = (
            "Rows that `select` chose, and with time the earlier ones, train every chain."
            if config.folds
            else "With swag.mode=folds it would cover all."
        )
        notes.append(
            f"This covers only the {len(found):,} of {total:,} examples that were held out. {why}"
        )
    if classes and unknown:
        notes.append(
            f"It can't tell which labels of {listing(classes[label] for label in unknown)} are wrong, as the "
            "model can't recognise those classes from the inputs. None of them is marked as suspect."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    ranked = found[[*places, *COLUMNS]].reset_index(drop=True)
    if file:
        _write_page(page, ranked, found, raw, places, notes)
    return ranked


def _write_page(
    page: Page,
    ranked: pd.DataFrame,
    found: pd.DataFrame,
    raw: Dataset,
    places: list[str],
    notes: list[str],
) -> None:
    examples = found[:SHOWN].to_dict("records")
    for name in {example["split"] for example in examples}:
        of_split = {example["index"]: example for example in examples if example["split"] == name}
        for index, example in examples_at(raw.splits[name], list(of_split), raw.spec).items():
            of_split[index] |= shown(raw.spec, example)
    suspects, tables = found[found["suspect"]], {}
    if raw.spec.classes:
        pairs = suspects.value_counts(["label", "suggested"])[:10].items()
        rows = [[label, suggested, str(count)] for (label, suggested), count in pairs]
        tables = (
            {"The commonest suspects": (["label", "suggested", "examples"], rows)} if rows else {}
        )
        picture = histogram(
            *np.histogram(found["score"], 50, (0, 1)), "1 − the probability of the label"
        )
    else:
        counted = np.histogram(found["score"].clip(upper=3 * _FAR), 60, (0, 3 * _FAR))
        picture = histogram(
            *counted, f"standard deviations from the prediction, up to {3 * _FAR:g}", _FAR
        )
    page.write(
        tables,
        [("The scores of all examples.", picture)],
        ranked,
        title="Labels to check",
        verdict=f"{len(suspects):,} of {len(found):,} labels ({len(suspects) / len(found):.1%}) are suspect.",
        warnings=notes,
        notes=[
            "A suspect label is one that the model contradicts. A hard or rare example looks the same, so check each."
        ],
        gallery=Gallery("The likeliest mistakes", "", [*places, *COLUMNS], examples),
    )
