"""The paper's baselines, through the same averaging and metrics as SWAG."""

from dataclasses import replace

from swag_dist.config.baselines import baseline_trainings, ensemble_members
from swag_dist.evaluation.averaging import Members
from swag_dist.evaluation.laplace import laplace_method
from swag_dist.evaluation.methods import Evaluator, Method
from swag_dist.evaluation.shared_posterior import SharedPosterior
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
    """Call on every rank, once the baselines' trainings have finished."""
    config, run, world = evaluator.bench.config, evaluator.run, evaluator.world
    wanted, trainings = config.baselines.methods, baseline_trainings(config)
    methods: dict[str, Method] = {}

    def add(name: str, members: Members, *trained: str) -> None:
        runs = [run.baseline(training) for training in trained] or [run]
        methods[name] = Method(evaluator.average(name, members), runs)

    if "sgd" in trainings:
        add("sgd", evaluator.trained([run.baseline("sgd")]), "sgd")
        if evaluator.validates:
            methods["sgd_temperature"] = evaluator.tempered(methods["sgd"])
    if "mc_dropout" in wanted:
        model = evaluator.build(trainings["mc_dropout"].model)
        on_every_rank = evaluator.trained([run.baseline("mc_dropout")] * world.size, model)
        add("mc_dropout", _with_dropout(evaluator, on_every_rank), "mc_dropout")
    if "swa_dropout" in wanted:
        model = evaluator.build(trainings["swa_dropout"].model)
        stored = SharedPosterior(Snapshot.open(run.baseline("swa_dropout").posterior), model, world)
        mean = stored.draws(replace(evaluator.recipe(0), draws=world.size))
        add("swa_dropout", _with_dropout(evaluator, mean), "swa_dropout")
    if "sgld" in wanted:
        stored = SharedPosterior(
            Snapshot.open(run.baseline("sgld").posterior), evaluator.model, world
        )
        add("sgld", stored.iterates(), "sgld")
    if "laplace" in wanted:
        methods["laplace"] = laplace_method(evaluator)
    if "sgd_iterates" in wanted:
        add("sgd_iterates", evaluator.posterior.iterates())
    if "deep_ensemble" in wanted:
        names = ensemble_members(config)
        add("deep_ensemble", evaluator.trained([run.baseline(name) for name in names]), *names)
    return methods
