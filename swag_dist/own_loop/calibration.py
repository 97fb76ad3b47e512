"""`calibrate`: from a model and its posterior to results, a report and a predictor."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from swag_dist.config.load import change, config_text, validate
from swag_dist.config.schema import OWN_LOOP, Config
from swag_dist.data.batch import Batch, as_model_takes
from swag_dist.data.index import Spec
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.errors import UsageError
from swag_dist.evaluation.evaluate import evaluate_run
from swag_dist.inference.calibration import split_validation
from swag_dist.inference.conformal import least_examples
from swag_dist.jobs.plan import check_classification_settings
from swag_dist.jobs.stored_run import publish_evaluation
from swag_dist.library.posterior import Posterior
from swag_dist.methods.registry import methods_for
from swag_dist.own_loop.batches import BatchReader, check_reusable
from swag_dist.own_loop.context import OwnContext, OwnData, TerminalReporter
from swag_dist.own_loop.describing import describe, noise_std, target_reader
from swag_dist.own_loop.folder import check_folder, store_posterior
from swag_dist.own_loop.loaders import Loaders, StoredBatches
from swag_dist.posterior.batchnorm import batchnorm_statistics
from swag_dist.posterior.derived import replacing_weights, restoring_modes
from swag_dist.posterior.layout import unwrap
from swag_dist.posterior.shards import is_sharded
from swag_dist.posterior.state import FROZEN, FROZEN_ATTRIBUTE, check_fit, load_tensors, model_state
from swag_dist.report.summary import show_results
from swag_dist.store.lease import lease
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot
from swag_dist.tasks.choose import build_task
from swag_dist.terminal import Terminal
from swag_dist.training.reporter import Reporter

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
    **settings: Any,
) -> dict[str, Any]:
    """Score and calibrate every method as a job does, and return what `results.json` holds.

    It shows its progress and the verdict, and leaves the model as it found it. With several ranks,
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
        settings: keys of the config's section `evaluate`, such as `num_samples=10`.
    """
    model, run = unwrap(model), RunFolder(Location.of(out))
    if not isinstance(posterior, Posterior):
        raise UsageError(f"`posterior` should be swag.posterior(), not {type(posterior).__name__}.")
    given = {"validation": validation} | ({} if test is None else {"test": test})
    config = check_arguments(
        given | ({} if refresh is None else {"refresh": refresh}), task, settings
    )
    config = change(config, _settings_of(posterior, config))
    layout, _, rest = posterior.parts()
    check_fit(
        model, layout.shapes | {name: own.shape for name, own in rest.items()}, "the posterior"
    )
    device = next(model.parameters()).device
    world, terminal = Mesh.create(1, device, process_group).world, Terminal()
    world.first(partial(check_folder, run, posterior))

    with ExitStack() as stack:
        stack.callback(terminal.end_progress)
        weights = stack.enter_context(_left_as_found(model))
        load_tensors(model.eval(), {key: own for key, own in rest.items() if key.endswith(FROZEN)})
        needs_refresh = check_refresh(model, refresh)
        reporter = TerminalReporter(terminal) if world.rank == 0 else Reporter()
        reporter.progress("reading the batches", 0, 0)
        placing = _Placing(model)
        loaders = stack.enter_context(closing(Loaders(BatchReader(model, prepare), placing, world)))
        splits = {name: loaders.split(name, batches) for name, batches in given.items()}
        inputs = []
        if needs_refresh and refresh is not None:
            inputs = loaders.sample(
                "refresh", refresh, config.evaluate.batchnorm_examples, config.evaluate.seed
            )
        if "batch_size" not in settings:  # for the predictor
            config = change(config, {"evaluate.batch_size": max(splits["validation"].sizes)})

        spec = _spec_of(model, splits, placing, config, classes, world)
        data, own_task = OwnData(config, spec, device, splits, inputs), build_task(task, spec)
        check_classification_settings(config.evaluate, own_task)
        for method in methods_for(config):
            method.check(data.dataset, own_task)
        world.first(lambda: stack.enter_context(lease(run.root)))
        world.first(partial(_start, run, config, posterior))
        world.each(lambda: Snapshot.open(run.posterior).bytes)  # which every rank must see
        evaluate_run(OwnContext(model, weights, data, own_task, run, world, reporter))
        world.first(partial(publish_evaluation, run, run, config))
    if world.rank == 0:
        show_results(terminal, run, run, config)
    return run.read_results()


def check_arguments(
    batches: Mapping[str, Any], task: str | None, settings: Mapping[str, Any]
) -> Config:
    """Raise for what can be known to be wrong without a posterior. Return the config so far."""
    for name, own in batches.items():
        check_reusable(name, own)
    for name in settings.keys() & _NEEDS_A_JOB:
        raise UsageError(f"calibrate doesn't take `{name}`, which needs a job's own data.")
    if settings.get("batchnorm_augment"):
        raise UsageError("calibrate can't augment. Give it `refresh` batches that are augmented.")
    return validate(
        {
            "data": {"source": OWN_LOOP},
            "task": task,
            "swag": {"max_rank": 1 << 20},  # until the posterior says
            "evaluate": {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()},
            "tracking": {"enabled": False},
        }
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


def _settings_of(posterior: Posterior, config: Config) -> dict[str, Any]:
    states, stored = posterior.parts()[1], posterior.snapshot
    held = max(len(state.columns) for state in states)
    if (rank := max([config.evaluate.rank or 0, *config.evaluate.ranks])) > held:
        raise UsageError(
            f"`rank` or `ranks` asks for {rank} columns, but the posterior has {held}."
        )
    return {
        "swag.max_rank": held if held > 1 else 0,
        "swag.chains": len(stored.counts if stored else states),
        "swag.mode": "independent" if stored and stored.independent else "forked",
    }


@contextmanager
def _left_as_found(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Give a copy of the model's state, which is put back at the end, as are its modes."""
    marked = {module for module in model.modules() if hasattr(module, FROZEN_ATTRIBUTE)}
    state = {
        name: own.detach().clone() if is_sharded(own) else own.detach().to("cpu", copy=True)
        for name, own in model_state(model).items()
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
        self._like = next(own for own in model.parameters() if own.is_floating_point())
        self.targets: Callable[[Tensor], Tensor] = lambda y: y

    def __call__(self, batch: Batch) -> Batch:
        batch = batch | ({"y": self.targets(batch["y"])} if "y" in batch else {})
        return as_model_takes(batch, self._like)


def _spec_of(
    model: nn.Module,
    splits: Mapping[str, StoredBatches],
    placing: _Placing,
    config: Config,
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
            update={"noise_std": world.gather(noise_std(model, validation, rows))[0]}
        )
    return spec


def _start(run: RunFolder, config: Config, posterior: Posterior) -> None:
    if not run.config.exists():  # it marks the folder as ours, should this call not end
        run.config.write_bytes(config_text(config).encode())
    run.pending.root.delete()
    store_posterior(run, posterior)
