"""`swag_dist.train` and `swag_dist.sweep`, and the example project."""

import shutil

import pytest

import swag_dist
from swag_dist import Predictor, SwagError
from tests.support import lab
from tests.support.runs import ROOT, command, on_datasets, results_of

NOISY = {"task.name": "tests.support.lab:Noisy", "task.args.noise": 0.1}


def test_train_takes_a_dict_and_returns_the_results(tmp_path):
    config = on_datasets(tmp_path).model_dump()
    results = swag_dist.train(
        config, {"run.storage": tmp_path / "elsewhere", "swag": {"lr": 0.01}} | NOISY
    )
    assert results == results_of(tmp_path / "elsewhere/run") | {
        "run": str(tmp_path / "elsewhere/run")
    }
    assert results["test"]["swag"]["noisiness"] == 0.1
    assert len(Predictor(results["run"], trust_code=True).predict(lab.load()["test"])) == 160
    with pytest.raises(SwagError, match="Name it as a string"):
        swag_dist.train(config, {"model.name": lab.net})


@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 0)])
def test_a_sweep_varies_a_task_s_argument_and_chooses_by_its_metric(
    tmp_path, mode, best, with_figures
):
    sweep = {"space": {"task.args.noise": [0, 3]}, "metric": "noisiness", "mode": mode}
    found = swag_dist.sweep(on_datasets(tmp_path, NOISY | {"sweep": sweep}).model_dump())
    assert found["best"]["task.args.noise"] == found["results"]["test"]["swag"]["noisiness"] == best
    assert "validation noisiness" in (tmp_path / "run/report.html").read_text()


def test_a_sweep_s_metric_is_checked_before_any_training(tmp_path):
    with pytest.raises(SwagError, match=r"needs a sweep\.mode"):
        swag_dist.sweep(on_datasets(tmp_path).model_dump(), {"sweep.metric": "accuracy"})
    with pytest.raises(SwagError, match="Did you mean 'accuracy'"):
        swag_dist.sweep(
            on_datasets(tmp_path).model_dump(), {"sweep.metric": "acuracy", "sweep.mode": "max"}
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_example_project_learns_and_its_run_keeps_no_data_that_lies_beside_it(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(project := shutil.copytree(ROOT / "examples/project", tmp_path / "project"))
    (project / "lab/patients.csv").write_text("private")
    with (project / "lab/data.py").open("a") as file:
        file.write(
            '\nfrom pathlib import Path\nassert (Path(__file__).parent / "patients.csv").read_text()\n'
        )
    results = swag_dist.train("digits.yaml", {"tracking.enabled": False, "evaluate.num_samples": 5})
    assert results["test"][results["default_method"]]["macro_f1"] > 0.95
    assert not list(project.glob("runs/**/patients.csv"))
    command("predict", "runs/digits", "lab.data:load", "--out", "test.csv", "--trust-code")
    assert len((project / "test.csv").read_text().splitlines()) == 1 + 397
