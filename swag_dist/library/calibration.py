"""`calibrate`: from a model and its posterior to results, a report and a predictor."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.batchnorm import average_batchnorm, batchnorm_statistics, reshuffled
from swag_dist.core.posterior.derived import replacing_weights, restoring_modes
from swag_dist.core.posterior.layout import unwrap
from swag_dist.core.posterior.shards import is_sharded
from swag_dist.core.posterior.state import (
    FROZEN,
    FROZEN_ATTRIBUTE,
    check_fit,
    load_tensors,
    model_state,
)
from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.errors import UsageError
from swag_dist.inference.calibration.conformal import least_examples
from swag_dist.inference.calibration.temperature import split_validation
from swag_dist.inference.ensembles.draws import ShardedPosterior
from swag_dist.inference.ensembles.ensemble import TrainedNetworks
from swag_dist.inference.evaluation.evaluate import evaluate_run
from swag_dist.inference.methods.context import FitContext, split_scorer
from swag_dist.inference.methods.registry import posterior_methods
from swag_dist.library.batches import BatchReader, Loaders, StoredBatches, check_reusable
from swag_dist.library.folder import check_folder, store_posterior
from swag_dist.library.posterior import Posterior
from swag_dist.library.task_choice import describe, noise_std
from swag_dist.service.jobs.plan import check_classification_settings
from swag_dist.service.jobs.stored_run import publish_evaluation
from swag_dist.service.mlflow.tracker import tracked
from swag_dist.service.report.summary import show_results
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import change, config_text, validate_as
from swag_dist.training.config.schema import Calibration
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.batch import Batch, as_model_takes, copy_batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.data.targets import target_reader
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.registry import build_task

_NEEDS_A_JOB = ("ood", "shift", "geometry")


def calibrate(
    model: nn.Module,
    posterior: Posterior,
    *,
    validation: Iterable[Any],
    test: Iterable[Any] | None = None,
    refresh: Iterable[Any] | None = None,
    out: str | os.PathLike[str],
    task: str | None = None,
    classes: Sequence[str] | None = None,
    prepare: Callable[[Any], Any] | None = None,
    process_group: Any = None,
    register: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score and calibrate every method as a job does, and return what `results.json` holds.

    It shows its progress and how good the model is, and leaves the model as it found it. With several ranks,
    call it on all of them.

    Args:
        model: the trained model, on its device. Its present weights are scored as `last_iterate`.
        posterior: from `SWAG.posterior()` or `Posterior.load()`.
        validation: a DataLoader or a list of batches, on which scales, temperatures and conformal
            thresholds are fitted. A batch is `(x, y)`, or a dict of the model's arguments with the
            target under `y`, `labels`, `label`, `target` or `targets`.
        test: batches that the results are reported on, and nothing is fitted on.
        refresh: training batches, from which each draw's BatchNorm statistics are recomputed.
        out: a folder or `s3://` URI that all ranks share. An earlier result there is replaced.
        task: `classification`, `regression`, `multilabel`, `segmentation` or `module:Class`. By
            default it follows from the outputs and the targets.
        classes: the names of the classes or labels; by default their numbers.
        prepare: what your loop does to a batch before the model gets it, such as normalising.
        process_group: the ranks that call it; by default all.
        register: a name under which the result goes into MLflow's registry, at `MLFLOW_TRACKING_URI` or else in
            `runs/mlflow.db`.
        settings: keys of the config's section `evaluate`, such as `num_samples=10`.
    """
    model, run = unwrap(model), RunFolder(Location.of(out))
    if not isinstance(posterior, Posterior):
        raise UsageError(f"`posterior` should be swag.posterior(), not {type(posterior).__name__}.")
    given = {"validation": validation} | ({} if test is None else {"test": test})
    config = check_arguments(
        given | ({} if refresh is None else {"refresh": refresh}), task, settings, register
    )
    _check_rank(posterior, config.evaluate)
    layout, _, rest = posterior.parts()
    check_fit(
        model,
        layout.shapes | {name: tensor.shape for name, tensor in rest.items()},
        "the posterior",
    )
    device = next(model.parameters()).device
    world, terminal = Mesh.create(1, device, process_group).world, Terminal()
    world.first(partial(check_folder, run, posterior))

    with ExitStack() as stack:
        stack.callback(terminal.end_progress)
        weights = stack.enter_context(_left_as_found(model))
        load_tensors(
            model.eval(), {key: tensor for key, tensor in rest.items() if key.endswith(FROZEN)}
        )
        needs_refresh = check_refresh(model, refresh)
        reporter = _TerminalReporter(terminal) if world.rank == 0 else Reporter()
        reporter.progress("reading the batches", 0, 0)
        placing = _Placing(model)
        loaders = stack.enter_context(closing(Loaders(BatchReader(model, prepare), placing, world)))
        splits = {name: loaders.split(name, batches) for name, batches in given.items()}
        inputs = []
        if needs_refresh and refresh is not None:
            inputs = loaders.sample(
                "refresh", refresh, config.evaluate.batchnorm_examples, config.evaluate.seed
            )
            inputs = reshuffled(inputs) or inputs  # as each batch may be of one class
        if "batch_size" not in settings:  # for the predictor
            config = change(config, {"evaluate.batch_size": max(splits["validation"].sizes)})

        spec = _spec_of(model, splits, placing, config, classes, world)
        built_task = build_task(task, spec)
        check_classification_settings(config.evaluate, built_task)
        chains = len(posterior.snapshot.counts if posterior.snapshot else posterior.parts()[1])
        methods = posterior_methods(config.evaluate, chains)
        for method in methods:
            method.check(built_task, has_validation=True)
        world.first(lambda: stack.enter_context(lease(run.root)))
        world.first(partial(_start, run, config, posterior))
        world.each(lambda: Snapshot.open(run.posterior).bytes)  # which every rank must see

        def refresh_draw(draw: nn.Module) -> None:  # on copies, as a model may change its input
            copies = map(copy_batch, inputs)
            average_batchnorm(draw, copies, built_task.forward, are_shuffled=True)

        stored = ShardedPosterior(Snapshot.open(run.posterior), model, world)
        last = TrainedNetworks(model, [lambda: weights], stored.world)
        scored = split_scorer(built_task, model, splits, config.evaluate, refresh_draw)
        evaluate_run(
            FitContext(stored, last, scored, config.evaluate, run, world, reporter), methods, task
        )
        world.first(partial(publish_evaluation, run, run, config))
        if register:
            world.first(partial(_send_to_mlflow, run, config, terminal))
    if world.rank == 0:
        show_results(terminal, run, run)
    return run.read_results().as_stored()


def check_arguments(
    batches: Mapping[str, Any],
    task: str | None,
    settings: Mapping[str, Any],
    register: str | None = None,
) -> Calibration:
    """Raise for what can be known to be wrong without a posterior. Return the settings."""
    for name, loader in batches.items():
        check_reusable(name, loader)
    for name in settings.keys() & _NEEDS_A_JOB:
        raise UsageError(f"calibrate doesn't take `{name}`, which needs a job's own data.")
    if settings.get("batchnorm_augment"):
        raise UsageError("calibrate can't augment. Give it `refresh` batches that are augmented.")
    given = {
        key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()
    }
    return validate_as(
        Calibration,
        {
            "task": task,
            "evaluate": given,
            "tracking": {"enabled": register is not None, "register": register},
        },
    )


def check_refresh(model: nn.Module, refresh: object) -> bool:
    """Return whether the model has BatchNorm statistics to refresh."""
    statistics = batchnorm_statistics(model)
    if statistics and refresh is None:
        raise UsageError(
            f"The model has BatchNorm ({next(iter(statistics)).rpartition('.')[0]}), whose statistics "
            "must be recomputed for each draw. Pass the training loader as `refresh`."
        )
    return bool(statistics)


def _check_rank(posterior: Posterior, settings: EvaluateConfig) -> None:
    held = max(len(state.columns) for state in posterior.parts()[1])
    if (rank := max([settings.rank or 0, *settings.ranks])) > held:
        raise UsageError(
            f"`rank` or `ranks` asks for {rank} columns, but the posterior has {held}."
        )


class _TerminalReporter(Reporter):
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def progress(self, stage: str, done: int, total: int) -> None:
        self._terminal.progress(stage, done, total)


@contextmanager
def _left_as_found(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Give a copy of the model's state, which is put back at the end, as are its modes."""
    marked = {module for module in model.modules() if hasattr(module, FROZEN_ATTRIBUTE)}
    state = {
        name: tensor.detach().clone()
        if is_sharded(tensor)
        else tensor.detach().to("cpu", copy=True)
        for name, tensor in model_state(model).items()
    }
    with restoring_modes(model):
        try:
            yield state
        finally:
            with replacing_weights(model):
                load_tensors(model, state)
            load_tensors(model, state)  # spectral norms' vectors have just been refreshed
            for module in set(model.modules()) - marked:
                vars(module).pop(FROZEN_ATTRIBUTE, None)


class _Placing:
    """Moves a batch to the model. Once the task is known, `targets` puts them in its form."""

    def __init__(self, model: nn.Module) -> None:
        self._like = next(
            parameter for parameter in model.parameters() if parameter.is_floating_point()
        )
        self.targets: Callable[[Tensor], Tensor] = lambda y: y

    def __call__(self, batch: Batch) -> Batch:
        batch = batch | ({"y": self.targets(batch["y"])} if "y" in batch else {})
        return as_model_takes(batch, self._like)


def _spec_of(
    model: nn.Module,
    splits: Mapping[str, StoredBatches],
    placing: _Placing,
    config: Calibration,
    classes: Sequence[str] | None,
    world: Axis,
) -> Spec:
    validation, level = splits["validation"], config.evaluate.conformal_level
    spec = describe(model, validation, config.task, classes)
    if ":" not in (config.task or ""):
        placing.targets = target_reader(spec)
        for split in splits.values():  # a bad target is named now, before anything is written
            for index in range(len(split.sizes)):
                placing.targets(split.stored(index)["y"])
    if spec.noise_std:
        least = least_examples(level) if level else None
        rows = split_validation(validation.examples, least, config.evaluate.seed).fitting
        spec = spec.model_copy(
            update={"noise_std": world.all_gather_object(noise_std(model, validation, rows))[0]}
        )
    return spec


def _send_to_mlflow(run: RunFolder, config: Calibration, terminal: Terminal) -> None:
    with tracked(run, config, terminal):
        pass  # it is sent whole, as the context ends


def _start(run: RunFolder, config: Calibration, posterior: Posterior) -> None:
    if not run.config.exists():  # it marks the folder as ours, should this call not end
        run.config.write_bytes(config_text(config).encode())
    run.pending.root.delete()
    run.mlflow.delete()  # MLflow can't change a run's results, so these become another run there
    store_posterior(run, posterior)
