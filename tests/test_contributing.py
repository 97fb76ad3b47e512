"""Follows the recipes of CONTRIBUTING.md, with the code that it shows."""

import re
import sys
import wave

import mlflow
import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor
from swag_dist.inference import methods
from swag_dist.plugins import KINDS, TASKS
from swag_dist.training import tasks
from swag_dist.training.data import kinds
from tests.support.runs import ROOT, command, results_of

pytestmark = pytest.mark.long

QUICK = ("train.epochs=8", "evaluate.num_samples=3", "run.name=r", "--no-ray")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Put the file that a section shows into a package, and return its line for the registry."""
    monkeypatch.chdir(tmp_path)
    added = []

    def add_file(heading, package):
        section = (
            (ROOT / "CONTRIBUTING.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
        )
        code, name = re.search(r"```python\n(# \S+/(\w+)\.py\n.*?)```", section, re.S).groups()
        (tmp_path / "added").mkdir()
        (tmp_path / f"added/{name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "added")])
        added.append(f"{package.__name__}.{name}")
        return re.findall(r'`"(\w+)": "([\w.:]+)"`', section)

    yield add_file
    for module in added:
        sys.modules.pop(module, None)


def pack_counts():
    x = np.random.default_rng(0).normal(size=(600, 3))
    np.savez("a.npz", x=x, y=np.random.default_rng(1).poisson(np.exp(1 + 0.5 * x[:, 0])))
    command("pack", "a.npz", "--task", "regression", "--out", "packed")
    return x


def test_a_new_kind_of_data_packs_trains_predicts_and_serves(follow, monkeypatch, tmp_path):
    ((name, home),) = follow("Add a kind of data", kinds)
    for module in ("swag_dist.training.data.kinds", "swag_dist.training.data.packing"):
        monkeypatch.setattr(f"{module}.KINDS", {name: home, **KINDS})
    generator = np.random.default_rng(0)
    for label, pitch in (("high", 2.0), ("low", 0.3)):
        (tmp_path / "sounds" / label).mkdir(parents=True)
        for index in range(100):
            tone = 9000 * np.sin(pitch * np.arange(500)) + generator.normal(0, 900, 500)
            with wave.open(f"sounds/{label}/{index}.wav", "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(tone.astype("<i2").tobytes())

    command("pack", "sounds", "--out", "packed")
    command("train", "tabular-classification", *QUICK)
    assert results_of("runs/r")["test"]["swag"]["accuracy"] == 1
    command("predict", "runs/r", "sounds/low", "--out", "p.csv")
    assert pd.read_csv("p.csv")["label"].tolist() == ["low"] * 100

    (model,) = (tmp_path / "runs/mlartifacts").rglob("MLmodel")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(mlflow.pyfunc, "_add_code_from_conf_to_system_path", lambda *_, **__: None)
    request = pd.DataFrame({"sound": [(tmp_path / "sounds/high/0.wav").read_bytes()]})
    assert mlflow.pyfunc.load_model(str(model.parent)).predict(request)["label"].tolist() == [
        "high"
    ]


def test_a_new_task_trains_and_predicts(follow, monkeypatch):
    ((name, kind),) = follow("Add a task", tasks)
    monkeypatch.setitem(TASKS, name, kind)
    x = pack_counts()
    command("train", "tabular-regression", f"task={name}", "tracking.enabled=false", *QUICK)
    rates = Predictor("runs/r").predict(x)["rate"]
    assert np.corrcoef(rates, np.exp(0.5 * x[:, 0]))[0, 1] > 0.9


def test_a_new_method_gets_a_row_and_predicts(follow):
    follow("Add a method", methods)
    x = pack_counts()
    command("train", "tabular-regression", "tracking.enabled=false", *QUICK)
    assert results_of("runs/r")["fitted"]["wide_swag"]["temperature"] > 0
    wide, plain = (
        Predictor("runs/r", method=method).predict(x) for method in ("wide_swag", "swag")
    )
    assert wide["model_uncertainty"].mean() > plain["model_uncertainty"].mean()
