"""`swag-dist predict`."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.registry import is_in_mlflow, locate_run, pinned
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.errors import UsageError, listing
from swag_dist.inference.prediction.output import (
    check_maps_replaceable,
    check_output,
    check_replaceable,
    maps_folder,
    with_maps_written,
    write_predictions,
)
from swag_dist.inference.prediction.predictor import (
    TEXTS_CUT,
    InputReader,
    Predictor,
    default_memory_mb,
    memory_of,
)
from swag_dist.plugins import TYPED_COLUMNS, load
from swag_dist.service.ray.cluster import cluster_address, connected
from swag_dist.terminal import Terminal
from swag_dist.training.config.machine import cpu_count
from swag_dist.training.config.stored import data_settings_of
from swag_dist.training.data.examples import CUT, Examples
from swag_dist.training.data.inputs import names_function
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.prefetch import read_ahead
from swag_dist.user_code import wrap_user_errors


def _needs_sharding(run: str, workers: int, device: str, memory_mb: float | None) -> bool:
    """Whether the run's model was sharded, and it and one draw exceed the memory for the draws."""
    folder = current_evaluation(RunFolder(Location.of(run))).predictor
    needed = (folder / PREDICTOR_FILE).exists() and read_predictor(folder).sharded_bytes
    if not needed:
        return False
    if workers > 1:
        if device == "cpu" or torch.cuda.is_available():
            return needed > 2**20 * (default_memory_mb(device) if memory_mb is None else memory_mb)
        return memory_mb is None or needed > 2**20 * memory_mb  # the workers' GPUs are unknown here
    with wrap_user_errors(f"The device {device}"):
        has = needed if workers else memory_of(device)
    if needed > has:
        raise UsageError(
            f"This run's model and one draw need {needed / 1e9:,.1f} GB, and the device has "
            f"{has / 1e9:,.1f} GB. With --workers they are spread over several."
        )
    return False


def _noting_unseen(
    blocks: Iterable[Examples], predictor: Predictor, counts: Counter[str]
) -> Iterator[Examples]:
    for block in blocks:
        if (marks := predictor.unseen(block)) is not None:
            # A date has several features of one name, of which the first counts.
            pairs = list(zip(predictor.spec.feature_names, marks.sum(0).tolist(), strict=True))
            first = dict(reversed(pairs))
            counts.update({name: first[name] for name, _ in pairs})
        counts[CUT] += int(np.sum(block.get(CUT, 0)))
        yield block


def predict_to_file(
    run: str,
    source: str,
    out: str,
    inputs: InputOptions,
    terminal: Terminal,
    *,
    workers: int,
    max_error: float | None = None,
    wait_seconds: float = 300,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Predict for a file or folder, and write the result.

    `options` are those of `Predictor`. Without `workers`, Ray isn't imported.
    """
    file, run = Location.of(out), pinned(run)
    uri = locate_run(run).uri
    check_output(file, Location.of(source))
    if names_function(source):
        inputs = replace(inputs, run_data=data_settings_of(uri))
    if workers and options.get("model"):
        raise UsageError("--model is built in this process, so it can't go with --workers.")
    sharded = _needs_sharding(uri, workers, options["device"], options["memory_mb"])
    if workers and options["memory_mb"] is None and options["device"] == "cpu":
        options["memory_mb"] = default_memory_mb("cpu") / workers  # they may share a machine
    with warnings.catch_warnings(record=True) as caught:
        # With workers this one only reads, and learns whether theirs will keep the draws.
        kind = InputReader if sharded else Predictor
        predictor = kind(uri, **(options | {"device": "cpu"} if workers else options))
    has_maps = "uncertainty_map" in predictor.columns
    if not overwrite:
        check_replaceable(file, predictor.columns)
        if has_maps:
            check_maps_replaceable(maps_folder(file))
    for message in (*predictor.caveats, *(str(warning.message) for warning in caught)):
        terminal.warn(message)
    rule = None if max_error is None else predictor.review_rule(max_error)
    flagged = unseen = unfamiliar = 0
    by_column: Counter[str] = Counter()
    blocks = _noting_unseen(read_ahead(predictor.blocks(source, inputs)), predictor, by_column)

    def counted(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        nonlocal flagged, unseen, unfamiliar
        done = 0
        for frame in frames:
            flagged += int(frame["review"].sum()) if rule else 0
            unseen += int(frame["unseen"].sum()) if "unseen" in frame else 0
            unfamiliar += int(frame["unfamiliar"].sum()) if "unfamiliar" in frame else 0
            terminal.progress("predicting", detail=f"{(done := done + len(frame)):,} examples")
            yield frame

    with ExitStack() as stack:
        frames: Iterable[pd.DataFrame] = (
            predictor.predict_block(block, max_error=max_error) for block in blocks
        )
        if workers:
            stack.enter_context(connected(cluster_address(None), cpu_count(), verbose=False))
            from swag_dist.service.ray.prediction import predict_on_ray, predict_sharded

            if sharded:
                terminal.say(f"The model is too large for one worker, so {workers} share it.")
            if is_in_mlflow(run) and cluster_address(None):
                uri = run  # each node fetches its own copy
            frames = (predict_sharded if sharded else predict_on_ray)(
                blocks, uri, options, workers, max_error, wait_seconds, terminal.say
            )
        if has_maps:
            frames = with_maps_written(frames, maps_folder(file), len(predictor.spec.classes or ()))
        restore_types = load(TYPED_COLUMNS)(source, inputs) if inputs.keep else None
        rows = write_predictions(counted(frames), file, restore_types)
    terminal.end_progress()
    terminal.say(f"Wrote {rows:,} predictions of {predictor.method} to {file}")
    if has_maps:
        terminal.say(f"Their masks and uncertainty maps are in {maps_folder(file)}")
    if cut := by_column.pop(CUT, 0):
        terminal.warn(TEXTS_CUT.format(cut))
    if unfamiliar:
        terminal.say(f"{unfamiliar:,} of them ({unfamiliar / rows:.1%}) are marked `unfamiliar`.")
    if unseen:
        columns = listing(f"{name} ({count:,})" for name, count in (+by_column).most_common())
        terminal.warn(
            f"{unseen:,} of the rows have what training never saw: a value far outside its range, a new "
            f"category or a missing value. The column `unseen` marks them. By column: {columns}."
        )
    if rule:
        terminal.explain(f"{flagged:,} of them ({flagged / rows:.1%}) are flagged. {rule.promise}")
