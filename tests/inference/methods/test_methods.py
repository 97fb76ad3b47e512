import shutil

import numpy as np
import pytest
import torch

from swag_dist import Posterior, Predictor
from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.state import load_tensors
from swag_dist.core.store.checkpoint import read_last, read_state
from swag_dist.inference.calibration.temperature import TemperatureFit
from swag_dist.inference.ensembles.ensemble import DropoutMasks, TrainedNetworks
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.inference.evaluation.advice import IN_A_JOB, warnings_from
from swag_dist.inference.methods.context import Fitted, TrainedJob
from swag_dist.inference.methods.registry import best_swag_method, trainings_for
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from swag_dist.training.models.build import build_model
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import Hook
from tests.support import dense
from tests.support.networks import transformer
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, complete, data_of, pack_images, small, task_of, trainer

EXPERIMENTS = {"evaluate.shift": [1.0], "evaluate.ranks": [0, 2], "evaluate.geometry": 2}


def nll(data, models):
    """The NLL of the mean probability, written plainly."""
    batch = next(data.loader("test").in_order(10_000))
    with torch.no_grad():
        p = torch.stack([model(batch["x"]).softmax(1) for model in models]).mean(0)
    return pytest.approx(-p[torch.arange(len(p)), batch["y"]].log().mean().item(), abs=1e-5)


def drawn(data, posteriors, count, **options):
    for index in range(count):
        model = build_model(data.config.model, task_of(data.config), 0)
        posteriors[index % len(posteriors)].sample_into(model, index, **options)
        data.refresh_batchnorm(model, task_of(data.config).forward)
        yield model.eval()


@pytest.fixture(scope="module", params=["forked", "independent"])
def chains(request, images, tmp_path_factory):
    changes = CNN | EXPERIMENTS | {"swag.chains": 2, "swag.mode": request.param}
    config = small(images, tmp_path_factory.mktemp("runs"), changes)
    return config, on_ranks(2, complete, config)[0]


def test_each_method_is_the_plain_average_over_the_library_s_draws(chains):
    config, results = chains
    data, folder = data_of(config), folder_of(config).posterior.uri
    whole, each = [Posterior.load(folder)], [Posterior.load(folder, chain=c) for c in (0, 1)]
    assert whole[0].count == (4 if config.independent else 8)
    test = {name: scores["nll"] for name, scores in results["test"].items()}
    assert test["swa"] == nll(data, drawn(data, whole, 1, scale=0))
    assert test["swag"] == nll(data, drawn(data, whole, 5))
    assert test["swag_diag"] == nll(data, drawn(data, whole, 5, scale=1, rank=0))
    assert test["multiswag"] == nll(data, drawn(data, each, 5))
    assert ("pooled_swa_nll" in results["diagnostics"]) != config.independent


@pytest.mark.parametrize(("ranks", "batch"), [(1, 7), (3, 100)])
def test_results_do_not_depend_on_ranks_or_batch_size(chains, tmp_path, ranks, batch):
    config, results = chains
    shutil.copytree(config.run.storage, tmp_path / "copy")
    other = change(config, {"run.storage": str(tmp_path / "copy"), "evaluate.batch_size": batch})
    again = on_ranks(ranks, complete, other, False)[0]
    for name, scores in results["test"].items():
        assert again["test"][name] == pytest.approx(scores, abs=1e-4)
        assert again["shift"]["1"][name]["nll"] == pytest.approx(
            results["shift"]["1"][name]["nll"], abs=1e-4
        )
    assert again["geometry"][0]["sigma"] == pytest.approx(results["geometry"][0]["sigma"], rel=1e-5)


def test_geometry_walks_the_dense_posterior_s_leading_direction(chains):
    config, results = chains
    posterior = Posterior.load(folder_of(config).posterior.uri)
    covariance = dense.covariance_of(posterior)
    values, vectors = torch.linalg.eigh(covariance - torch.diag(posterior.variance))
    sigma = (0.5 * vectors[:, -1] @ covariance @ vectors[:, -1]).sqrt().item()
    assert results["geometry"][0]["sigma"] == pytest.approx(sigma, rel=1e-4)
    assert results["diagnostics"]["spectrum"][0] == pytest.approx(values[-1].item(), rel=1e-4)


def test_predict_reproduces_every_method(chains, images):
    config, results = chains
    for method in ("swa_temperature", "swag", "swag_diag", "multiswag", "multiswag_calibrated"):
        frame = Predictor(folder_of(config).root.uri, method=method).predict(images)
        chosen = [row[f"probability_{row['target']}"] for _, row in frame.iterrows()]
        assert -np.log(chosen).mean() == pytest.approx(results["test"][method]["nll"], abs=1e-5)
        inside = np.mean(
            [f'"{row["target"]}"' in row["conformal_set"] for _, row in frame.iterrows()]
        )
        assert inside == pytest.approx(results["conformal"][method]["coverage"], abs=0.004)
        assert inside > 0.84  # 0.9, less three standard errors


def test_changing_the_test_labels_changes_nothing_that_is_fitted(images, tmp_path):
    changes = {"baselines.methods": ["sgd"]}
    honest = complete(small(images, tmp_path / "a", changes))
    wrong = complete(
        small(pack_images(tmp_path / "p", lambda y: (y + 1) % 3), tmp_path / "b", changes)
    )
    assert set(honest["fitted"]) == {"swa_temperature", "sgd_temperature", "swag_calibrated"}
    for key in ("fitted", "validation", "default_method", "diagnostics"):
        assert honest[key] == wrong[key]
    assert honest["conformal"]["swag"]["threshold"] == wrong["conformal"]["swag"]["threshold"]
    assert honest["test"]["swag"]["nll"] < wrong["test"]["swag"]["nll"]


@pytest.fixture(scope="module")
def compared(images, tmp_path_factory):
    methods = ["sgd", "mc_dropout", "swa_dropout", "sgld", "sgd_iterates", "deep_ensemble"]
    changes = {"baselines.methods": methods, "baselines.ensemble_size": 2, "baselines.dropout": 0.5}
    config = small(
        images,
        tmp_path_factory.mktemp("runs"),
        changes | {"evaluate.num_samples": 300, "evaluate.scales": []},
    )
    return config, on_ranks(2, complete, config)[0]


def last_model(data, run, settings):
    model = build_model(settings, task_of(data.config), 0)
    load_tensors(model, read_state(run.checkpoints, read_last(run.checkpoints), 0)["model"])
    return model.eval()


def test_sgd_is_annealed_and_an_ensemble_averages_different_members(compared, tmp_path):
    config, results = compared
    plain = trainer(change(config, {"train.schedule": "annealed", "run.storage": str(tmp_path)}))
    plain.run()
    assert plain.history[-1]["lr"] == pytest.approx(0.01 * config.train.lr)
    assert results["test"]["sgd"]["nll"] == nll(data_of(config), [plain.model.eval()])
    second = last_model(data_of(config), folder_of(config).baseline("member_1"), config.model)
    assert (dense.flatten(second) - dense.flatten(plain.model)).abs().mean() > 0.05
    assert results["test"]["deep_ensemble"]["nll"] == nll(data_of(config), [plain.model, second])
    assert (
        results["cost"]["deep_ensemble"]["epochs"],
        results["cost"]["deep_ensemble"]["forward_passes"],
    ) == (8, 2)


@pytest.mark.parametrize("name", ["sgd_iterates", "sgld"])
def test_iterate_ensembles_are_the_iterates_that_were_collected(compared, tmp_path, name):
    config, results = compared
    trained_with = {t.name: t.config(config) for t in trainings_for(config)}.get(name, config)
    again, models = trainer(change(trained_with, {"run.storage": str(tmp_path)})), []

    class Keep(Hook):
        def after_step(self, trainer):
            if trainer.schedule.collects(trainer.step):
                models.append(build_model(config.model, task_of(config), 0))
                models[-1].load_state_dict(trainer.model.state_dict())

    again.hooks = [*again.hooks, Keep()]
    again.run()
    assert results["test"][name]["nll"] == nll(data_of(config), models[-3:])


@pytest.mark.parametrize("name", ["mc_dropout", "swa_dropout"])
def test_dropout_baselines_approach_the_exact_average_over_all_masks(compared, name):
    config, results = compared
    data, run = data_of(config), folder_of(config).baseline(name)
    model = last_model(data, run, config.model)
    if name == "swa_dropout":
        Posterior.load(run.posterior.uri).sample_into(model, 0, scale=0)
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 2.0])] * 8)
    exact = nll(
        data, [lambda x, mask=mask: model.head(model.body(x) * mask) for mask in masks]
    ).expected
    error = abs(results["test"][name]["nll"] - exact)
    assert error < 0.008 and error < abs(nll(data, [model]).expected - exact) / 2


def test_dropout_is_on_in_torch_s_fused_transformer_layers(images, tmp_path):
    config, model = small(images, tmp_path), transformer()
    network = TrainedNetworks(model, [dict], Axis())
    block = Block(lambda: data_of(config).loader("test").in_order(100))
    one, two = (
        Scorer(task_of(config)).average(DropoutMasks(network, passes, 0), [block])[0]
        for passes in (1, 2)
    )
    assert (one - two).abs().max() > 0.01


def test_unused_layers_train_and_random_tensors_are_rebuilt_for_evaluation(images, tmp_path):
    changes = {"model.name": "tests.support.networks:Awkward", "model.args": {}}
    config = small(images, tmp_path, changes)
    results = on_ranks(2, complete, config)[0]
    (again := trainer(config)).run()
    assert results["test"]["last_iterate"]["nll"] == nll(data_of(config), [again.model])


def test_a_collapsed_or_drifting_posterior_and_a_bad_pool_are_warned_of(images, tmp_path):
    constant = {"train.schedule": "constant", "swag.every": 0.25, "swag.max_rank": 8}
    (collapsed,) = [
        w
        for w in complete(small(images, tmp_path / "a", constant | {"swag.lr": 1e-9}))["warnings"]
        if "collapsed" in w
    ]
    assert "swag.lr" in collapsed
    early = constant | {"swag.start_epoch": 0, "train.lr": 0.003}
    assert "swag.start_epoch" in complete(small(images, tmp_path / "b", early))["warnings"][-1]
    healthy = {
        "collapsed_share": 0.1,
        "straightness": 1,
        "chains_swa_nll": 0.5,
        "pooled_swa_nll": 0.49,
    }
    assert warnings_from(healthy, IN_A_JOB) == []
    assert "Use multiswag" in warnings_from(healthy | {"pooled_swa_nll": 0.6}, IN_A_JOB)[0]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_state_reaches_evaluation_and_prediction(images, tmp_path):
    config = small(
        images, tmp_path, {"model.name": "tests.support.networks:Unusual", "model.args": {}}
    )
    results = on_ranks(2, complete, config)[0]
    data, posterior = data_of(config), Posterior.load(tmp_path / "run/posterior")
    models = list(drawn(data, [posterior], 5))
    assert models[0].steps == 48 and not models[0].norm.running_mean.any()
    assert results["test"]["swag"]["nll"] == nll(data, models)
    frame = Predictor(tmp_path / "run", method="swag", trust_code=True).predict(images)
    chosen = [row[f"probability_{row['target']}"] for _, row in frame.iterrows()]
    assert -np.log(chosen).mean() == nll(data, models)


@pytest.mark.parametrize(
    ("lead", "expected"), [(0.01, "multiswag_calibrated"), (0.5, "swag_calibrated")]
)
def test_one_independent_chain_replaces_the_mixture_only_if_clearly_better(chains, lead, expected):
    config = chains[0]
    context = TrainedJob(data_of(config), task_of(config), folder_of(config), Axis()).context(
        Reporter()
    )
    mixed = 1 + torch.tensor([-1.0, 1.0]).repeat(200)
    for name, losses in (
        ("swag_calibrated", torch.full((400,), 1 - lead)),
        ("multiswag_calibrated", mixed),
    ):
        context.fits[name] = Fitted(
            context.draws(0.5), TemperatureFit(1.0, losses, float(losses.sum()))
        )
    assert best_swag_method(context).name == (expected if config.independent else "swag_calibrated")
