"""Joins the methods' results into `Results`, for every way of evaluating."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from swag_dist.core.store.documents import File, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import ConformalRecord, MethodRecord, Record
from swag_dist.core.store.results import BASE_RATE, ByMethod, DataFigures, Losses, Results
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.tensors import write_tensors
from swag_dist.inference.calibration.conformal import output_columns
from swag_dist.inference.ensembles.splits import SplitScorer
from swag_dist.inference.evaluation.advice import Remedies
from swag_dist.inference.evaluation.scoring import Scored
from swag_dist.inference.evaluation.verdict import CorruptedLosses, verdict
from swag_dist.inference.methods.context import SHIFT
from swag_dist.inference.methods.registry import kinds_named
from swag_dist.keys import tag
from swag_dist.redaction import redact_tree
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.corrupted import CORRUPTED
from swag_dist.training.data.module import Split
from swag_dist.training.data.spec import Spec

# These have an entry for each method, except `shift`, which has such a table for each noise level.
_TABLES = (
    "test",
    "validation",
    "error",
    "fitted",
    "cost",
    "conformal",
    "conformal_by_class",
    "by_category",
    "pit",
    "predicted",
    "ood",
    "shift",
    "corrupted",
    "reliability",
    "risk_coverage",
)


class MethodResult(Record):
    """All that the results and the predictor need from one method."""

    metrics: dict[str, dict[str, Any]]  # by split
    # Its entries in the tables of `results.json` that have one for each method, by table.
    entries: dict[str, dict[str, Any]]
    curves: dict[str, dict[str, list[dict[str, Any]]]] = Field(default_factory=dict)
    diagnostics: dict[str, float] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)  # shown if it is the default
    corrupted_losses: list[float] = Field(default_factory=list)
    predictor: MethodRecord | None
    losses: File = None  # the NLL of each example of the judged split


def method_record(
    splits: SplitScorer, scored: Scored, folder: Location, level: float | None, **fields: Any
) -> MethodRecord:
    """What `predict` needs of a scored method. `fields` are those that scoring doesn't give."""
    conformal, outcomes = scored.conformal, None
    columns = output_columns(
        splits.scorer.task,
        splits.one_example,
        conformal,
        splits_uncertainty=fields["splits_uncertainty"],
    )
    if scored.outcomes:
        outcomes = write_tensors(folder, f"outcomes-{uuid.uuid4().hex[:12]}.arrow", scored.outcomes)
    return MethodRecord(
        conformal=ConformalRecord(**asdict(conformal), level=level) if conformal else None,
        outputs=[(name, np.asarray(values).dtype.kind in "OU") for name, values in columns.items()],
        outcomes=outcomes,
        knots=scored.knots,
        **fields,
    )


def _method_tables(results: Mapping[str, MethodResult]) -> dict[str, Any]:
    tables: dict[str, Any] = {table: {} for table in (*_TABLES, "curves")}
    for name, result in results.items():
        for split, metrics in result.metrics.items():
            if split.startswith(SHIFT):
                tables["shift"].setdefault(split.removeprefix(SHIFT), {})[name] = metrics
            else:
                tables[split][name] = metrics
        for table, entry in result.entries.items():
            tables[table][name] = entry
        for setting, lines in result.curves.items():
            tables["curves"].setdefault(setting, {}).update(lines)
    return tables


def _write_losses(out: RunFolder, losses: Tensor, split: Split, spec: Spec) -> Losses:
    tensors = {"nll": losses}
    if "groups" in split.metadata:
        tensors["group"] = torch.from_numpy(
            np.unique(split.metadata["groups"], return_inverse=True)[1]
        )
    file = write_tensors(out.root, out.losses.name, tensors)
    return Losses(examples=tag(*split.identity, spec.classes), file=file)


def _corrupted_losses(
    splits: SplitScorer, results: Mapping[str, MethodResult]
) -> CorruptedLosses | None:
    if CORRUPTED not in splits.splits:
        return None
    losses = {
        name: np.array(result.corrupted_losses)
        for name, result in results.items()
        if result.corrupted_losses
    }
    return CorruptedLosses(losses, splits.splits[CORRUPTED].metadata["groups"])


def write_results(
    out: RunFolder,
    splits: SplitScorer,
    settings: EvaluateConfig,
    results: Mapping[str, MethodResult],
    losses: Mapping[str, Tensor],
    *,
    default: str,
    sizes: Mapping[str, int],
    remedies: Remedies,
    warnings: Sequence[str] = (),
    chosen_by: ByMethod | None = None,
    swag: str | None = None,
    optimism: float = 0.0,
    **fields: Any,
) -> None:
    """Join the methods' results with the verdict, and write `results.json`. Call on one rank.

    Args:
        out: the folder to write `results.json` and the losses into.
        splits: what the methods were scored on.
        settings: those of the evaluation.
        results: by method.
        losses: each method's NLL of each example of the judged split.
        default: the method that `predict` uses.
        sizes: the examples in each split.
        remedies: how the verdict advises.
        warnings: those that don't come from scoring.
        chosen_by: earlier validation metrics that choose the baseline, if there are no new ones.
        swag: the network's own method, if the default has trees.
        optimism: by how much stopping early has flattered the networks' NLL out of fold.
        fields: those of `Results` that scoring doesn't give, such as `posterior`.
    """
    task, judged, tables = splits.scorer.task, splits.splits[splits.judged], _method_tables(results)
    tables["predicted"] = {
        name: counts for name, counts in tables["predicted"].items() if name == default
    }
    kinds, validation = kinds_named(results), tables["validation"] or chosen_by or {}
    # With no validation data to choose by, the verdict takes the first: one that can predict.
    cheap = sorted(
        (kind for kind in kinds if kind.cheap_baseline), key=lambda kind: not kind.predicts
    )
    classes, is_binary = (
        task.spec.classes,
        len(task.spec.classes or ()) == 2 and task.spec.places == 1,
    )
    is_crossed = "folds" in judged.metadata
    # Each number that is fitted on n examples lowers their NLL by about 1 / n (Akaike 1974).
    allowances = {
        kind.name: len(tables["fitted"].get(kind.name, ())) / judged.examples
        + (0 if kind.rival or kind.name == BASE_RATE else optimism)
        for kind in kinds
        if is_crossed
    }
    document = Results(
        **tables,
        default_method=default,
        out_of_fold=splits.rows.overlap,
        verdict=verdict(
            {name: values.numpy() for name, values in losses.items()},
            {
                name: metrics["nll"]
                for name, metrics in validation.items()
                if name in results and metrics["nll"] is not None
            },
            default=default,
            cheap=[kind.name for kind in cheap],
            annealed=any(kind.annealed for kind in kinds),
            split="out-of-fold" if is_crossed else splits.judged,
            allowances=allowances,
            swag=swag,
            rival=next((kind.name for kind in kinds if kind.rival), None),
            epochs={name: cost.get("epochs") for name, cost in tables["cost"].items()},
            groups=judged.metadata.get("groups"),
            is_density=task.spec.task == "regression",
            corrupted=_corrupted_losses(splits, results),
            rmse={
                name: error["value"]
                for name, error in tables["error"].items()
                if error["metric"] == "rmse" and error["value"] is not None
            },
            how_to_anneal=remedies.no_annealing,
        ),
        losses=_write_losses(out, losses[default], judged, task.spec),
        reliability_axes=task.reliability_axes,
        data=DataFigures(
            examples=dict(sizes),
            corrupted=splits.splits[CORRUPTED].examples if CORRUPTED in splits.splits else 0,
            classes=classes or task.spec.labels,
            positive=classes[task.spec.positive] if classes and is_binary else None,
        ),
        settings=redact_tree(settings.model_dump()),
        warnings=[*warnings, *results[default].warnings],
        **fields,
    )
    write_json(out.results, document.as_stored())
