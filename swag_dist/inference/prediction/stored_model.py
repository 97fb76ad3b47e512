"""`StoredModel`: a finished run's model, task and stored methods, without its data or its config."""

import copy
import os
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.layout import named_tensors, unwrap
from swag_dist.core.posterior.shards import mesh_of
from swag_dist.core.store.documents import interpreting
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import (
    EnsembleRecord,
    MethodRecord,
    open_snapshot,
    read_predictor,
)
from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.registry import locate_run
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.inference.calibration.conformal import Conformal
from swag_dist.inference.ensembles.draws import ShardedPosterior
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.ensembles.storing import open_ensemble
from swag_dist.plugins import EMBEDDER, load
from swag_dist.training.config.load import top_module
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.config.sections.task import TaskConfig
from swag_dist.training.data.batch import Batch, Collated, as_model_takes, in_float32
from swag_dist.training.data.datasets.kind import Collate, TorchData
from swag_dist.training.data.datasets.reading import moved
from swag_dist.training.data.examples import UNCOLLATED, Examples, count
from swag_dist.training.data.inputs import is_dataset
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.loader import Preprocessor
from swag_dist.training.models.build import place_model
from swag_dist.training.models.sharding import Sharding
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.registry import build_task
from swag_dist.training.tasks.regression import Regression
from swag_dist.user_code import import_object, require_trust, use_code, wrap_user_errors


def _built_by(factory: str) -> nn.Module:
    """`module:function`, which is looked for in the working directory too, and takes no arguments."""
    if ":" not in factory:
        raise UsageError(f"--model should be module:function, not {factory!r}.")
    use_code(Location.of("."), [top_module(factory)])
    with wrap_user_errors(factory):
        model = import_object(factory)()
    if not isinstance(model, nn.Module):
        raise UsageError(f"{factory} should return a torch.nn.Module, not {type(model).__name__}.")
    return model


class StoredModel:
    """A finished run's model, task and methods. `files` is the predictor's folder, and `record` what describes it.

    With `ranks`, the model is sharded over them, and all must do the same with it.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        trust_code: bool,
        device: str | torch.device,
        ranks: Axis | None = None,
        model: nn.Module | str | None = None,
    ) -> None:
        named = RunFolder(locate_run(run))
        self.folder, self.files = named.trained, current_evaluation(named).predictor
        file = self.files / PREDICTOR_FILE
        if not file.exists():
            raise UsageError(f"{named.root} isn't a finished run: {file} is missing.")
        self.record = record = read_predictor(self.files)
        with interpreting(file):
            taken = read_spec(record.spec)  # by the model
            self.spec = taken.raw
            self._settings = ModelConfig.model_validate(record.model)

        if model is None and record.needs_model:
            raise UsageError(
                f"calibrate wrote {named.root}, which has a model's weights but not its code. Name a function "
                "that builds it with --model module:function or, in Python, use Predictor(folder, model=model)."
            )
        if isinstance(model, str):
            model = _built_by(model)
        if model is not None and mesh_of(named_tensors(model).values()) is not None:
            raise UsageError(
                "`model` is sharded. Build a new one, whose weights needn't be trained."
            )
        self._given = model
        names = [self._settings.name if model is None else "", record.task or "", *taken.user_code]
        user_code_of = [name for name in names if ":" in name]
        require_trust(user_code_of, trust_code)
        use_code(self.folder.code, list(map(top_module, user_code_of)))
        self.task = build_task(TaskConfig(name=record.task, args=record.task_args), taken)
        self.collate = Collate(taken.collate if isinstance(taken, TorchData) else None)
        with wrap_user_errors(f"The device {device}"):
            self.preprocess = Preprocessor(taken, torch.device(device))
        self._sharding = Sharding(Mesh.single(ranks), record.blocks) if ranks else None
        snapshot = cache(lambda: open_snapshot(self.folder, record))
        self._posterior = cache(lambda model: ShardedPosterior(snapshot(), model, ranks or Axis()))
        self._ensembles: dict[str, Ensemble] = {}

    @cached_property
    def model(self) -> nn.Module:
        return self.new_model()

    def new_model(self) -> nn.Module:
        device, seed = self.preprocess.device, self.record.seed
        if self._given is not None:  # a copy, since each draw overwrites it
            with wrap_user_errors("Copying the model"):
                return copy.deepcopy(unwrap(self._given)).to(device)
        return place_model(self._settings, self.task, seed, device, self._sharding)

    @cached_property
    def embedder(self) -> Any:
        """The frozen backbone. Called on a block of examples, it returns their features."""
        return load(EMBEDDER)(self.spec, self.files, self.preprocess.device)

    def taken(self, block: Examples, names: Sequence[str]) -> Examples:
        """Return these fields of a block. A frozen backbone replaces the inputs by their features."""
        if UNCOLLATED in block:
            return {UNCOLLATED: block[UNCOLLATED]}
        if not self.record.backbone:
            return {name: block[name] for name in names}
        others = {name: block[name] for name in names if name not in self.spec.inputs}
        return {"x": self.embedder(block)} | others

    def batch(self, examples: Examples) -> Batch:
        """Turn examples into a batch as the model takes it. A model that a user has given may have any precision."""
        if isinstance(spec := self.spec, TorchData) and UNCOLLATED in examples:
            size = count(examples)
            entries = spec.entries(
                self.collate(examples[UNCOLLATED].tolist()), size, labelled=False
            )
            return spec.as_batch(moved(entries, self.preprocess.device), size)
        batch = self.preprocess(examples)
        if self._given is None:
            return batch
        return as_model_takes(
            batch, next(p for p in self.model.parameters() if p.is_floating_point())
        )

    def ragged_batch(self, inputs: Any) -> Batch | None:
        """Return the inputs as one batch, if they are a batch that can't be cut into examples."""
        spec = self.spec
        if not isinstance(spec, TorchData) or not spec.is_ragged:
            return None
        if is_dataset(inputs) or isinstance(
            inputs, str | os.PathLike | torch.utils.data.DataLoader
        ):
            return None
        batch = Collated(
            moved(in_float32(spec.layout.model_inputs(inputs)), self.preprocess.device), 0
        )
        with wrap_user_errors("The model"):  # only its output says how many examples there are
            batch.size = len(Scorer(self.task).statistics(self.model.eval(), batch))
        return batch

    def method(self, name: str) -> MethodRecord:
        known = self.record.methods
        if name not in known:
            raise UsageError(
                f"This run can predict with {listing(known, 20)}, not {name}.{suggest(name, known)}"
            )
        return known[name]

    def task_of(self, name: str) -> Task:
        """The task, with that method's recalibration of its quantiles."""
        knots = self.method(name).knots
        return (
            self.task.with_knots(knots)
            if knots and isinstance(self.task, Regression)
            else self.task
        )

    def conformal(self, name: str) -> Conformal | None:
        stored = self.method(name).conformal
        return Conformal(stored.kind, stored.thresholds) if stored else None

    def ensemble(self, name: str) -> Ensemble:
        """Open a method's ensemble. Methods with the same members get the same object, and all share the one
        model.
        """
        record = self.method(name).ensemble
        key = record.model_dump_json()
        if key not in self._ensembles:
            self._ensembles[key] = self.open(record, self.model)
        return self._ensembles[key]

    def open(self, record: EnsembleRecord, model: nn.Module) -> Ensemble:
        return open_ensemble(record, self.files, model, lambda: self._posterior(model))
