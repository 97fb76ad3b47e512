"""The paper's baselines, through the same averaging and metrics as SWAG."""

from dataclasses import replace

from swag_dist.config.baselines import baseline_changes, baseline_trainings, trainings_needed
from swag_dist.errors import SwagError
from swag_dist.evaluation.averaging import Members
from swag_dist.evaluation.laplace import laplace_method
from swag_dist.evaluation.methods import Evaluator, Method
from swag_dist.evaluation.shared_posterior import SharedPosterior
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.store.snapshot import Snapshot


def _with_dropout(evaluator: Evaluator, single: Members) -> Members:
    """Many passes of one network, with its dropout on."""

    def load(indices: range) -> None:
        if indices.start == 0:
            single.load(range(evaluator.world.size))
            if single.refresh:
                evaluator.bench.refresh(single.model)

    return Members(single.model, evaluator.settings.num_samples, load, refresh=False, dropout=True)


def baseline_methods(evaluator: Evaluator) -> dict[str, Method]:
    """Call on every rank, once the baselines' trainings have ended. One that fails is left out."""
    config, methods = evaluator.bench.config, {}
    for name, trainings in trainings_needed(config).items():
        if name not in config.baselines.methods and not (
            name == "sgd" and "sgd" in baseline_changes(config)
        ):
            continue
        try:
            for training in trainings:
                if failure := read_if_present(evaluator.run.pending.failure(training)):
                    raise SwagError(failure["message"])
            methods[name] = _baseline(evaluator, name, [evaluator.baseline(t) for t in trainings])
        except SwagError as error:
            evaluator.failures[name] = str(error)
            continue
        if name == "sgd" and evaluator.validates:
            methods["sgd_temperature"] = evaluator.tempered(methods["sgd"])
    return methods


def _baseline(evaluator: Evaluator, name: str, runs: list[RunFolder]) -> Method:
    world = evaluator.world
    if name == "laplace":
        return laplace_method(evaluator)
    if name == "mc_dropout":
        model = evaluator.build(baseline_trainings(evaluator.bench.config)[name].model)
        members = _with_dropout(evaluator, evaluator.trained(runs * world.size, model))
    elif name == "swa_dropout":
        model = evaluator.build(baseline_trainings(evaluator.bench.config)[name].model)
        stored = SharedPosterior(Snapshot.open(runs[0].posterior), model, world)
        members = _with_dropout(
            evaluator, stored.draws(replace(evaluator.recipe(0), draws=world.size))
        )
    elif name == "sgld":
        members = SharedPosterior(
            Snapshot.open(runs[0].posterior), evaluator.model, world
        ).iterates()
    elif name == "sgd_iterates":
        members = evaluator.posterior.iterates()
    else:
        members = evaluator.trained(runs)
    return Method(evaluator.average(name, members), runs or [evaluator.run])
