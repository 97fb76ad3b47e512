"""`swag-dist predict`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import pandas as pd

from swag_dist.config.machine import cpu_count
from swag_dist.prediction.inputs import InputOptions
from swag_dist.prediction.output import check_output, write_predictions
from swag_dist.prediction.predictor import Predictor
from swag_dist.runtime.cluster import cluster_address, connected
from swag_dist.store.location import Location
from swag_dist.terminal import Terminal


def predict_to_file(
    run: str,
    source: str,
    out: str,
    inputs: InputOptions,
    terminal: Terminal,
    *,
    workers: int,
    **options: Any,
) -> None:
    """`options` are those of Predictor. Without `workers`, Ray isn't imported."""
    file, uri = Location.of(out), Location.of(run).uri
    check_output(file, Location.of(source))
    predictor = Predictor(uri, **(options | {"device": "cpu"} if workers else options))
    for caveat in predictor.caveats:
        terminal.warn(caveat)
    blocks = predictor.blocks(source, inputs)

    def counted(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        done = 0
        for frame in frames:
            terminal.progress("predicting", detail=f"{(done := done + len(frame)):,} examples")
            yield frame

    with ExitStack() as stack:
        frames: Iterable[pd.DataFrame] = map(predictor.predict_block, blocks)
        if workers:
            stack.enter_context(connected(cluster_address(None), cpu_count(), verbose=False))
            from swag_dist.runtime.data import predict_on_ray

            frames = predict_on_ray(blocks, uri, options, workers)
        rows = write_predictions(counted(frames), file)
    terminal.end_progress()
    terminal.say(f"Wrote {rows:,} predictions of {predictor.method} to {file}")
