"""`swag_cascade` and `swag_distilled`."""

import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from swag_dist import Predictor, SwagError
from swag_dist.inference.ensembles.cascade import _within_budget, stage_draws
from swag_dist.service.workers.reporter import FolderReporter
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, command, complete, houses, image_arrays, results_of, small
from tests.support.tasks import CLASSIFY, REGRESS

CHEAP = {
    "evaluate.num_samples": 12,
    "evaluate.max_passes": 4,
    "evaluate.familiar_level": None,  # or `predict` would give some more examples draws
    "distill.epochs": 2,
    "checkpoint.every_steps": 5,
}
METHODS = ("swag_cascade", "swag_distilled")
X, Y = image_arrays(301, 1)


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    config = small(
        images, tmp_path_factory.mktemp("runs"), CNN | CHEAP | {"evaluate.ood": str(images)}
    )
    return config, complete(config)


def copied(config, folder):
    shutil.copytree(folder_of(config).root.base, folder / config.run.name)
    return change(config, {"run.storage": str(folder)})


@pytest.mark.parametrize("method", METHODS)
def test_predict_gives_what_the_results_report(run, method):
    config, results = run
    frame = Predictor(folder_of(config).root.uri, method=method).predict(X)
    probabilities = frame.filter(like="probability_").to_numpy()
    nll = -np.log(probabilities[np.arange(len(Y)), Y]).mean()
    assert nll == pytest.approx(results["test"][method]["nll"], abs=1e-5)
    assert 0 < results["ood"][method]["auroc"] < 1


def test_the_cascade_costs_what_it_reports_and_keeps_to_its_budget(run):
    config, results = run
    with pytest.warns(UserWarning, match="budget"):  # streamed, so that each pass can be counted
        predictor = Predictor(folder_of(config).root.uri, method="swag_cascade", memory_mb=0)
    passed = []
    predictor.stored.model.register_forward_hook(lambda m, x, logits: passed.append(len(logits)))
    frame = predictor.predict(X)
    cost = results["cost"]["swag_cascade"]["forward_passes"]
    assert sum(passed) / len(X) == pytest.approx(cost, abs=0.01)
    assert 2 < cost < 4.5
    assert 0 < (frame["model_uncertainty"] > 1e-12).mean() <= 1


def test_a_cascade_s_answer_does_not_depend_on_its_batch(run):
    predictor = Predictor(folder_of(run[0]).root.uri, method="swag_cascade")
    whole = predictor.predict(X).select_dtypes("number").to_numpy()
    alone = [predictor.predict(X[i : i + 1]).select_dtypes("number") for i in range(0, 300, 5)]
    assert np.allclose(np.concatenate(alone), whole[:300:5], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("max_passes", [1, 1.5, 3, 7, 20, 40])
@pytest.mark.parametrize("share", [0.25, 1.0])
def test_every_plan_is_within_the_budget(max_passes, share):
    counts = stage_draws(max_passes, 30)
    reaching = _within_budget(share, counts, 1000, max_passes)
    assert list(reaching) == sorted(reaching, reverse=True)
    assert 1 + np.dot(reaching[1:], np.diff(counts)) / 1000 <= max_passes


def test_the_student_says_that_it_can_t_split_its_uncertainty(run):
    config, results = run
    predictor = Predictor(folder_of(config).root.uri, method="swag_distilled")
    assert list(predictor.predict(X[:2]).filter(like="uncertainty")) == ["total_uncertainty"]
    assert "can't split" in predictor.caveats[0]
    cost = results["cost"]["swag_distilled"]
    assert (cost["forward_passes"], cost["epochs"]) == (1, 6)


@pytest.mark.parametrize(("task", "outputs"), [(CLASSIFY, 4), (REGRESS, 2)])
def test_the_student_s_loss_is_least_at_the_averaged_prediction(task, outputs):
    members = torch.randn(5, 3, outputs, generator=torch.Generator().manual_seed(0))
    taught = [task.statistics(member) for member in members]
    student = torch.zeros(3, outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([student], max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (total := sum(task.distillation_loss(student, member) for member in taught)).backward()
        return total

    optimizer.step(loss)
    learned, averaged = task.statistics(student.detach()), torch.stack(taught).mean(0)
    targets = torch.tensor([0, 1, 3] if task is CLASSIFY else [95.0, 100.0, 120.0])
    assert torch.allclose(task.nll(learned, targets), task.nll(averaged, targets), atol=5e-3)


@pytest.mark.long
def test_any_number_of_workers_gives_the_same_cascade(run, tmp_path):
    config, results = run
    again = on_ranks(3, complete, copied(config, tmp_path), False)[0]
    for method in METHODS:  # and the student isn't trained again
        assert again["test"][method] == pytest.approx(results["test"][method], abs=1e-5)


def test_the_student_trains_on_all_workers_and_two_chains(images, tmp_path):
    config = small(images, tmp_path, CHEAP | {"swag.chains": 2, "swag.mode": "independent"})
    results = on_ranks(2, complete, config)[0]
    nll = {name: scores["nll"] for name, scores in results["test"].items()}
    assert max(nll[method] for method in METHODS) < nll["multiswag_calibrated"] + 0.1


def test_an_interrupted_student_resumes_and_ends_the_same(run, tmp_path, monkeypatch):
    config, steps = copied(run[0], tmp_path), []
    shutil.rmtree(folder_of(config).root.base + "/baselines")

    def progress(self, stage, done, total):
        if stage == "distilling":
            steps.append(done)
            if steps.count(17) == 1 and done == 17:
                raise KeyboardInterrupt

    monkeypatch.setattr(FolderReporter, "progress", progress)
    with pytest.raises(KeyboardInterrupt):
        complete(config, trains=False)
    assert complete(config, False)["test"]["swag_distilled"] == run[1]["test"]["swag_distilled"]
    assert steps.count(10) == 1


@pytest.mark.long
def test_both_can_be_added_to_a_finished_regression(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    houses(1500, 0).to_csv("h.csv", index=False)
    command("pack", "h.csv", "--target", "price", "--drop", "id", "--out", "packed")
    quick = ["train.epochs=10", "swag.start_epoch=5", "tracking.enabled=false", "run.name=r"]
    small = [
        "model.name=mlp",
        "model.args.hidden=[50]",
        "train.lr=0.005",
    ]  # which settles within ten epochs
    command("train", "tabular-regression", *quick, *small, "--no-ray")
    settings = ["evaluate.max_passes=5", "distill.epochs=3"]
    command("evaluate", "runs/r", *settings, "--replace", "--no-ray")
    assert set(METHODS) <= set(results_of("runs/r")["test"])
    new = houses(500, 1)
    for method in METHODS:
        frame = Predictor("runs/r", method=method).predict(new)
        nll = -stats.norm(frame["mean"], frame["std"]).logpdf(new["price"]).mean()
        assert nll < stats.norm(0, 20).entropy() + 0.15


@pytest.mark.automl
def test_they_are_refused_without_validation_data_before_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=X.reshape(-1, 36), y=Y + 0.5)
    command("pack", "a.npz", "--validation-size", 0, "--out", "packed")
    without_folds = ["swag.mode=forked", "train.epochs=4"]
    for setting in ("evaluate.max_passes=5", "distill.epochs=3"):
        with pytest.raises(SwagError, match="needs validation data"):
            command(
                "train",
                "tabular-regression",
                "data.source=packed",
                *without_folds,
                setting,
                "--no-ray",
            )
    assert not list(tmp_path.rglob("checkpoints"))
