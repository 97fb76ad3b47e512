"""`Predictor`: a stored run's calibrated predictions."""

import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from swag_dist.config.schema import ModelConfig
from swag_dist.data.index import Examples, Spec, count, rebatch
from swag_dist.data.preprocess import Preprocessor
from swag_dist.errors import FormatError, UsageError, listing, suggest
from swag_dist.evaluation.shared_posterior import Recipe
from swag_dist.inference.columns import output_columns
from swag_dist.inference.conformal import Conformal
from swag_dist.library.posterior import Posterior
from swag_dist.models.build import build_model
from swag_dist.posterior.derived import replacing_weights
from swag_dist.posterior.layout import FlatWeights
from swag_dist.posterior.state import load_tensors
from swag_dist.prediction.checks import refuse_non_finite_predictions, refuse_overflowing_inputs
from swag_dist.prediction.inputs import COPIED, ROW, InputOptions, read_inputs
from swag_dist.store import predictor as stored
from swag_dist.store.arrow import read_tensors
from swag_dist.store.documents import interpreting
from swag_dist.store.location import Location
from swag_dist.store.publishing import current_evaluation
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot
from swag_dist.tasks.choose import build_task
from swag_dist.user_code import require_trust, use_code, wrap_user_errors

_KEPT_DRAW_BYTES = 1 << 30  # beyond this, draws are made again for each block of examples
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
        file = directory / stored.FILE
        if not file.exists():
            raise UsageError(f"{folder.root} isn't a finished run: {file} is missing.")
        record = stored.read_predictor(directory)
        with interpreting(file):
            self.method: str = method or record["default"]
            if self.method not in record["methods"]:
                known = record["methods"]
                raise UsageError(
                    f"This run can predict with {listing(known)}, not {method}.{suggest(self.method, known)}"
                )
            settings = record["methods"][self.method]
            self.spec = Spec.model_validate(record["spec"])
            model, task = ModelConfig.model_validate(record["model"]), record["task"]
            self._recipe, self._batch_size = Recipe(**settings["recipe"]), record["batch_size"]
            self._temperature = settings["temperature"]
            self._conformal = settings["conformal"] and Conformal(**settings["conformal"])
            self.caveats: list[str] = settings.get("caveats", [])
        self.forward_passes: int = self._recipe.draws
        own_code = [name for name in (model.name, task or "") if ":" in name]
        require_trust(own_code, trust_code)
        use_code(folder.code, [name.split(":")[0].split(".")[0] for name in own_code])

        snapshot = Snapshot.open(folder.posterior)
        if stored.posterior_tag(snapshot.manifest) != record["posterior"]:
            raise FormatError(f"{file} belongs to another posterior than {folder.posterior}.")
        chains = len(snapshot.counts)
        self._posteriors = [
            Posterior._of(snapshot, chain)
            for chain in (range(chains) if self._recipe.mixture else [None])
        ]
        self._rests = [snapshot.rest(chain) for chain in range(chains) if self._recipe.mixture]
        self._batchnorm: dict[int, dict[str, Tensor]] = {}
        for part in settings["batchnorm"]:
            for path, tensor in read_tensors(directory, part).items():
                draw, _, name = path.partition("/")
                self._batchnorm.setdefault(int(draw), {})[name] = tensor

        self._task = build_task(task, self.spec)
        with wrap_user_errors(f"The device {device}"):
            self._preprocess = Preprocessor(self.spec, torch.device(device))
        self._model = (
            build_model(model, self._task, record["seed"]).to(device, torch.float32).eval()
        )
        self._posteriors[0].sample_into(self._model, 0, scale=0)  # checks the fit
        self._weights = FlatWeights(self._model, snapshot.layout)
        self._keeps = self._recipe.draws * snapshot.layout.size * 4 <= _KEPT_DRAW_BYTES
        self._draws: dict[int, Tensor] = {}
        self._lock = threading.Lock()  # all draws go through the one model

    def predict(self, inputs: Any) -> pd.DataFrame:
        """Return one row for each example. Several threads may call it at once.

        `inputs` is a path as for `swag-dist predict`, a table (DataFrame, dict of columns or list
        of rows), an array or dict of arrays, or a list of images (paths, bytes or PIL images).
        """
        frames = [self.predict_block(block) for block in self.blocks(inputs)]
        return pd.concat(frames, ignore_index=True)

    def blocks(self, inputs: Any, options: InputOptions | None = None) -> Iterator[Examples]:
        """Read the inputs in blocks of bounded size, for `predict_block`."""
        size = max(
            1,
            min(
                _BLOCK_EXAMPLES,
                _BLOCK_BYTES
                // (4 * max(self.spec.example_bytes, math.prod(self.spec.input_shape))),
            ),
        )
        done = 0
        for block in rebatch(read_inputs(inputs, self.spec, options or InputOptions()), size):
            yield block | {ROW: np.arange(done + 1, (done := done + count(block)) + 1)}
        if not done:
            raise UsageError("The input holds no examples.")

    @torch.no_grad()
    def predict_block(self, block: Examples) -> pd.DataFrame:
        examples = {name: block[name] for name in self.spec.inputs}
        batches = [self._preprocess(part) for part in rebatch([examples], self._batch_size)]
        task, total = self._task, torch.zeros((), dtype=torch.float64)
        refuse_overflowing_inputs(block, batches, self.spec)
        for index in range(self._recipe.draws):
            with self._lock, wrap_user_errors("The model"):
                self._load(index)
                parts = [task.statistics(task.forward(self._model, batch)) for batch in batches]
            total = total + torch.cat(parts).double().cpu()
        averaged = total / self._recipe.draws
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

    def _load(self, index: int) -> None:
        recipe, posterior = self._recipe, self._posteriors[index % len(self._posteriors)]
        draw = self._draws.get(index)
        if draw is None:
            draw = posterior.sample(index, recipe.seed, recipe.scale, recipe.rank)
            if self._keeps:
                self._draws[index] = draw
        with replacing_weights(self._model):
            self._weights.write(draw)
            if recipe.mixture:
                load_tensors(self._model, self._rests[index % len(self._rests)])
        load_tensors(self._model, self._batchnorm.get(index, {}))
