"""A method is one file."""

import ast
import sys

import numpy as np
import pandas as pd
import pytest

from swag_dist.inference import methods
from swag_dist.inference.methods.registry import methods_for
from swag_dist.training.config.load import config_text
from tests.support.runs import CNN, ROOT, command, results_of, small

# A kind of ensemble that the product doesn't have, so that storing it is tested too.
SHRUNKEN = """
from swag_dist.inference.ensembles.draws import PosteriorEnsemble
from swag_dist.inference.methods.base import Method


class Means(PosteriorEnsemble):
    def fill(self, members, parts):
        mean = self.posterior.state(0).mean.read(*self.posterior.ownership.span)
        for member, part in zip(members, parts):
            part.copy_(mean * (1 - 0.1 * member))


class Shrunken(Method):
    name, needs_validation = "shrunken", True

    def fit(self, context):
        return context.tempered(Means(context.posterior, size=3))
"""


@pytest.fixture
def added_file(tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/shrunken.py").write_text(SHRUNKEN)
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "more")])
    yield
    del sys.modules["swag_dist.inference.methods.shrunken"]


def test_a_new_file_appears_in_the_results_the_report_and_predict(added_file, images, tmp_path):
    (tmp_path / "run.yaml").write_text(config_text(small(images, tmp_path, CNN)))
    command("train", tmp_path / "run.yaml", "--no-ray")
    results = results_of(tmp_path / "run")
    assert results["cost"]["shrunken"]["forward_passes"] == 3
    assert results["conformal"]["shrunken"]["coverage"] > 0.8
    assert "<td>shrunken</td>" in (tmp_path / "run/report.html").read_text()
    command(
        "predict", tmp_path / "run", images, "--method", "shrunken", "--out", tmp_path / "p.csv"
    )
    rows = pd.read_csv(tmp_path / "p.csv").to_dict("records")
    nll = -np.log([row[f"probability_{row['target']}"] for row in rows]).mean()
    assert nll == pytest.approx(results["test"]["shrunken"]["nll"], abs=1e-6)


def test_no_code_compares_a_method_s_name(images, tmp_path):
    baselines = [
        file.stem for file in (ROOT / "swag_dist/inference/methods/baselines").glob("[a-z]*.py")
    ]
    config = small(images, tmp_path, {"swag.chains": 2, "baselines.methods": baselines})
    names = {method.name for method in methods_for(config)}
    assert len(names) >= 16
    found = set()
    for file in (ROOT / "swag_dist").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Compare | ast.Subscript | ast.match_case):
                texts = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                found |= {(file.name, name) for name in texts & names}
    optimizers = {
        (file, name) for file in ("optimizers.py", "train.py") for name in ("sgd", "sgld")
    }
    assert found == optimizers | {("laplace.py", "laplace")}  # and the package of that name
