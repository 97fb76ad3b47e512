"""`Predictor`: a stored run's calibrated predictions."""

import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from swag_dist.config.schema import ModelConfig
from swag_dist.data.index import Examples, Spec, count, rebatch
from swag_dist.data.preprocess import Preprocessor
from swag_dist.distributed.mesh import Axis
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.inference.columns import output_columns
from swag_dist.inference.conformal import Conformal
from swag_dist.inference.posterior import ShardedPosterior
from swag_dist.inference.scorer import Block, Scorer
from swag_dist.inference.stored import open_ensemble
from swag_dist.models.build import build_model
from swag_dist.prediction.checks import refuse_non_finite_predictions, refuse_overflowing_inputs
from swag_dist.prediction.inputs import COPIED, ROW, InputOptions, read_inputs
from swag_dist.store.documents import interpreting
from swag_dist.store.location import Location
from swag_dist.store.predictor import open_snapshot, read_predictor
from swag_dist.store.publishing import current_evaluation
from swag_dist.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.tasks.choose import build_task
from swag_dist.user_code import require_trust, use_code, wrap_user_errors

_OUTPUT_COPIES = 4  # of a block's predictions, while they are tempered and made into columns
_BLOCK_BYTES, _BLOCK_EXAMPLES = 128 << 20, 8192


class Predictor:
    """Averages the same draws, with the same BatchNorm statistics, as the run's evaluation did.

    Args:
        run: a run's folder or URI.
        method: `swag`, `swa`, `multiswag` and so on; by default the calibrated SWAG.
        trust_code: allow a model or task that isn't built in, whose code then runs.
        device: where to compute.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        method: str | None = None,
        trust_code: bool = False,
        device: str | torch.device = "cpu",
    ) -> None:
        folder = RunFolder(Location.of(run))
        directory = current_evaluation(folder).predictor
        file = directory / PREDICTOR_FILE
        if not file.exists():
            raise UsageError(f"{folder.root} isn't a finished run: {file} is missing.")
        record = read_predictor(directory)
        self.method: str = method or record.default
        if self.method not in record.methods:
            raise UsageError(
                f"This run can predict with {listing(record.methods, 20)}, not {method}."
                + suggest(self.method, record.methods)
            )
        settings = record.methods[self.method]
        with interpreting(file):
            self.spec = Spec.model_validate(record.spec)
            model_settings = ModelConfig.model_validate(record.model)
        self.caveats: list[str] = settings.caveats
        self._batch_size, self._temperature = record.batch_size, settings.temperature
        self._conformal = Conformal(**dict(settings.conformal)) if settings.conformal else None

        own_code = [name for name in (model_settings.name, record.task or "") if ":" in name]
        require_trust(own_code, trust_code)
        use_code(folder.code, [name.split(":")[0].split(".")[0] for name in own_code])
        self._task = build_task(record.task, self.spec)
        with wrap_user_errors(f"The device {device}"):
            self._preprocess = Preprocessor(self.spec, torch.device(device))
        model = build_model(model_settings, self._task, record.seed).to(device, torch.float32)

        def posterior() -> ShardedPosterior:
            return ShardedPosterior(open_snapshot(folder, record), model, Axis())

        self._ensemble = open_ensemble(settings.ensemble, directory, model, posterior)
        self.forward_passes: int = self._ensemble.size
        self._lock = threading.Lock()  # all members go through the one model

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Return one row for each example. Several threads may call it at once.

        `inputs` is a path as for `swag-dist predict`, a table (DataFrame, dict of columns or list
        of rows), an array or dict of arrays, or a list of images (paths, bytes or PIL images).
        """
        frames = [self.predict_block(block) for block in self.blocks(inputs)]
        return pd.concat(frames, ignore_index=True)

    def blocks(self, inputs: Any, options: InputOptions | None = None) -> Iterator[Examples]:
        """Read the inputs in blocks of bounded size, for `predict_block`."""
        input_values = max(self.spec.example_bytes, math.prod(self.spec.input_shape))
        example_bytes = 4 * input_values + 8 * _OUTPUT_COPIES * self._task.outputs
        size = max(1, min(_BLOCK_EXAMPLES, _BLOCK_BYTES // example_bytes))
        done = 0
        for block in rebatch(read_inputs(inputs, self.spec, options or InputOptions()), size):
            yield block | {ROW: np.arange(done + 1, (done := done + count(block)) + 1)}
        if not done:
            raise UsageError("The input holds no examples.")

    @torch.no_grad()
    def predict_block(self, block: Examples) -> pd.DataFrame:
        examples = {name: block[name] for name in self.spec.inputs}
        batches = [self._preprocess(part) for part in rebatch([examples], self._batch_size)]
        task = self._task
        refuse_overflowing_inputs(block, batches, self.spec)
        with self._lock:
            (averaged,) = Scorer(task).average(self._ensemble, [Block(lambda: batches)])
        refuse_non_finite_predictions(block, averaged)
        if self._temperature != 1:
            averaged = task.temper(averaged, self._temperature)
        columns = output_columns(task, averaged, self._conformal)
        copied = {
            name.removeprefix(COPIED): v for name, v in block.items() if name.startswith(COPIED)
        }
        return pd.DataFrame(
            {f"input_{n}" if n in columns else n: v for n, v in copied.items()} | columns
        )
