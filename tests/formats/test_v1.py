"""What version 1 of each format holds must open in every later release. Never regenerate these.

Release d832c44 wrote v1/table. Its paths were then made relative, and its pictures removed.
"""

import json
import os
import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch.distributed as dist

from swag_dist import Posterior, Predictor, SwagError
from tests.support.ranks import on_ranks
from tests.support.runs import cli, command, complete, houses, recipe, results_of

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())
PREDICTIONS = json.loads((V1 / "predictions.json").read_text("utf-8"))


def assert_predicts(frame, expected):
    expected = pd.DataFrame(expected)
    pd.testing.assert_frame_equal(
        frame[list(expected)][:3], expected, check_dtype=False, rtol=1e-4, atol=1e-5
    )


def assert_same_metrics(new, released, methods):
    for method in methods:
        expected = released["test"][method]
        assert {name: new["test"][method][name] for name in expected} == pytest.approx(
            expected, rel=1e-5, abs=1e-5
        )


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1 / "table", tmp_path / "table"))


def test_a_snapshot_gives_the_same_draws():
    posterior = Posterior.load(V1 / "run/posterior")
    assert (posterior.count, posterior.rank) == (4, 6)
    assert posterior.sample(3, seed=7).tolist() == pytest.approx(EXPECTED["draw"], abs=1e-6)


def test_a_predictor_and_packed_data_give_the_same_predictions():
    frame = Predictor(V1 / "run", method="swag").predict(V1 / "data")
    assert list(frame["confidence"]) == pytest.approx(EXPECTED["confidence"], abs=1e-5)


def test_a_run_is_inspected_and_evaluated_from_its_checkpoint(tmp_path, capsys):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    command("evaluate", run, f"data.source={V1 / 'data'}", "--no-ray")
    methods = ["last_iterate", "swa", "swag_diag", "swag", "multiswag"]
    assert_same_metrics(results_of(run / "evaluations/1"), results_of(run), methods)
    command("inspect", run)
    assert "4 iterates in 2 forked chains" in capsys.readouterr().out


def resume(run):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2")
    changes = [f"data.source={V1 / 'data'}", f"run.storage={run.parent}"]
    command("train", run / "config.yaml", *changes, "--no-ray")


def test_training_goes_on_from_a_checkpoint(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    max(run.glob("checkpoints/step-*")).unlink()
    (run / "results.json").unlink()
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("source: data", f"source: {V1 / 'data'}"))
    on_ranks(2, resume, run)
    assert Posterior.load(run / "posterior").sample(3, seed=7).tolist() == pytest.approx(
        EXPECTED["draw"], abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "run", "inputs"),
    [
        ("run", "run", "data"),
        ("houses", "table/houses", "table/new-houses.csv"),
        ("sweep/best", "table/sweep/best", "table/new-houses.csv"),
    ],
)
def test_every_method_predicts_the_same(name, run, inputs):
    expected = dict(PREDICTIONS[name])
    assert Predictor(V1 / run).method == expected.pop("default")
    for method, columns in expected.items():
        assert_predicts(Predictor(V1 / run, method=method).predict(V1 / inputs), columns)
        with warnings.catch_warnings(action="ignore"):  # that the draws aren't kept
            streaming = Predictor(V1 / run, method=method, memory_mb=0)
        assert_predicts(streaming.predict(V1 / inputs), columns)


def with_absolute_paths(run, data="houses-packed"):
    """As the release stored them."""
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace(data, str(Path(data).absolute())))


def test_a_finished_run_stays_finished_and_its_baseline_is_not_trained_again(table, capsys):
    with_absolute_paths("houses")
    before = (
        Path("houses/results.json").read_bytes(),
        set(Path("houses/baselines").rglob("*.arrow")),
    )
    settings = ["run.name=houses", "baselines.methods=[sgd]", "tracking.enabled=false"]
    command("train", "base.yaml", *settings, "--no-ray")
    assert "already finished" in capsys.readouterr().out
    command("evaluate", "houses", "--no-ray")
    assert_same_metrics(results_of("houses/evaluations/1"), results_of("houses"), ["sgd", "swag"])
    assert before == (
        Path("houses/results.json").read_bytes(),
        set(Path("houses/baselines").rglob("*.arrow")),
    )


def test_an_unfinished_run_resumes_and_ends_as_the_finished_one(table, capsys):
    with_absolute_paths("unfinished")
    command("train", "base.yaml", "run.name=unfinished", "tracking.enabled=false", "--no-ray")
    assert "Resuming after epoch 4" in capsys.readouterr().out
    assert_same_metrics(
        results_of("unfinished"), results_of("houses"), ["last_iterate", "swa", "swag"]
    )


def test_a_sweep_is_inspected_and_found_finished(table, capsys):
    with_absolute_paths("sweep")
    command("inspect", "sweep")
    command("sweep", "sweep/config.yaml")
    assert (
        capsys.readouterr().out.count(
            "swag.lr=0.02 evaluate.num_samples=4 (validation NLL 5.8060 of swag)"
        )
        == 2
    )


def test_a_logged_model_loads_and_predicts_the_same():
    import mlflow

    model = mlflow.pyfunc.load_model(str(V1 / "table/mlflow-model"))
    frame = model.predict(pd.read_csv(V1 / "table/new-houses.csv"))
    assert_predicts(frame, PREDICTIONS["houses"][PREDICTIONS["houses"]["default"]])


def test_a_run_is_scored_on_new_data_and_gains_review_flags(table, capsys):
    with pytest.raises(SwagError, match=r"evaluate RUN --replace"):
        Predictor("houses").predict("new-houses.csv", max_error=100)
    houses(400, 1).to_csv("labelled.csv", index=False)
    command("evaluate", "houses", "--data", "labelled.csv", "--recalibrate")
    frame = Predictor("houses/evaluations/1").predict("new-houses.csv", max_error=1000)
    assert not frame["review"].any()
    command("compare", "houses", "houses/evaluations/1")
    assert "houses has stored no losses. To get one, run" in " ".join(
        capsys.readouterr().out.split()
    )


def test_a_finished_run_trains_on_and_compares_with_what_it_was(table, capsys):
    with_absolute_paths("houses")
    longer = ["train.epochs=8", "scaling.workers=1", "tracking.enabled=false"]
    command("train", "houses/config.yaml", *longer, "--no-ray")
    assert Posterior.load("houses/posterior").count == 6
    capsys.readouterr()
    command("compare", "houses/earlier/6-epochs", "houses")
    output = " ".join(capsys.readouterr().out.split())
    assert "6-epochs has stored no losses." in output and "--replace" not in output


@pytest.mark.cluster
@pytest.mark.slow
def test_an_unfinished_sweep_goes_on_and_chooses_the_same(table):
    with_absolute_paths("sweep")
    before = json.loads(Path("sweep/sweep.json").read_text())
    for name in ("sweep.json", "report.html"):
        Path("sweep", name).unlink()
    for folder in ("best", f"trials/{before['best']['training']}"):
        shutil.rmtree(f"sweep/{folder}")
    cli("sweep", "sweep/config.yaml", "tracking.enabled=false")
    after = json.loads(Path("sweep/sweep.json").read_text())
    assert after["best"]["training"] == before["best"]["training"]
    assert after["best"]["nll"] == pytest.approx(before["best"]["nll"], abs=1e-4)


def test_a_table_of_version_1_marks_what_it_never_saw_and_trains_with_today_s_recipe(table):
    rows = {"area": [50, 50, None], "city": ["Oslo", "Olso", "Oslo"]}
    assert Predictor("houses").predict(rows)["unseen"].tolist() == [False, True, True]
    overrides = (
        "data.source=houses-packed",
        "train.epochs=8",
        "run.name=new",
        "tracking.enabled=false",
    )
    config = recipe("tabular-regression", *overrides)
    assert config.model.name == "tablenet" and complete(config)["test"]["swag"]["rmse"] > 0
