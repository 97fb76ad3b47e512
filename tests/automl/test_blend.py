"""The trees, and their blend with the network, from `fit` to each way of predicting."""

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

from swag_dist import Predictor
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.service.mlflow.logged_model import pip_requirements
from tests.support.runs import command, houses, results_of

QUICK = ["tracking.enabled=false", "evaluate.num_samples=3", "swag.mode=folds", "swag.chains=3"]


def fit(table, folder, *settings, target="y"):
    table.to_csv(folder / "t.csv", index=False)
    command("fit", folder / "t.csv", "--target", target, f"run.storage={folder}", *QUICK, *settings)
    return folder / "t"


def colours(count, seed):
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(2, count))
    score = a + (b > 0.5) + generator.normal(0, 0.7, count)
    return pd.DataFrame(
        {"a": a, "b": b, "y": np.array(["x", "y", "z"])[np.digitize(score, [0, 1])]}
    )


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    return fit(colours(200, 0), tmp_path_factory.mktemp("classes"), "train.epochs=8")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    return fit(houses(150, 0, noise=40), folder, "train.epochs=12", target="price")


def test_the_blend_ships_and_is_the_tempered_mixture_of_its_parts(classes):
    results, new = results_of(classes), colours(50, 1)
    assert results["default_method"] == "blend"

    def untempered(method):
        chances = Predictor(classes, method=method).predict(new).filter(like="probability_")
        raised = chances.to_numpy() ** results["fitted"][method]["temperature"]
        return raised / raised.sum(1, keepdims=True)

    weight = results["fitted"]["blend"]["trees_weight"]
    mixed = weight * untempered("gradient_boosting") + (1 - weight) * untempered(
        "multiswag_calibrated"
    )
    assert 0.05 < weight < 0.95
    np.testing.assert_allclose(untempered("blend"), mixed, atol=1e-6)


def test_what_the_trees_gain_is_not_credited_to_swag(classes):
    results = results_of(classes)
    verdict, nll = results["verdict"], {k: v["nll"] for k, v in results["validation"].items()}
    assert verdict["swag"]["method"] == "multiswag_calibrated"
    gain = nll[verdict["cheap_baseline"]] - nll["multiswag_calibrated"]
    assert verdict["swag"]["gain"] == pytest.approx(gain, abs=2.01 / 200)  # but for the allowances
    assert "blending with trees" in (classes / "report.html").read_text()


def test_a_logged_model_asks_for_lightgbm(classes):
    record = read_predictor(Location.of(classes / "predictor"))
    assert any(line.startswith("lightgbm==") for line in pip_requirements(record, classes / "code"))


@pytest.mark.long
def test_trees_ship_alone_if_they_are_clearly_better_and_then_rank_the_columns(tmp_path):
    generator = np.random.default_rng(0)
    shop = generator.integers(40, size=600)
    table = pd.DataFrame({"x": generator.normal(size=600), "shop": [f"s{n}" for n in shop]})
    run = fit(table.assign(y=shop % 3 == 0), tmp_path, "train.epochs=2", "train.lr=1e-5")
    results = results_of(run)
    assert results["default_method"] == "gradient_boosting"
    assert list(results["importance"]) == ["shop", "x"] and results["importance"]["shop"] > 0.5
    assert (Predictor(run).predict(table)["label"] == (shop % 3 == 0).astype(str)).mean() > 0.98


@pytest.mark.long
@pytest.mark.parametrize("method", ["blend", "gradient_boosting"])
def test_intervals_hold_on_new_rows(numbers, method):
    new = houses(3000, 1, noise=40)
    frame = Predictor(numbers, method=method).predict(new)
    assert 0.85 < new.price.between(frame.conformal_lower, frame.conformal_upper).mean() < 0.97
    assert ((frame["mean"] - new.price) ** 2).mean() ** 0.5 < 55


@pytest.mark.long
@pytest.mark.parametrize(
    ("run", "method"),
    [("classes", "blend"), ("numbers", "blend"), ("numbers", "gradient_boosting")],
)
def test_the_onnx_graph_predicts_as_the_run_does(request, run, method, tmp_path):
    import onnxruntime

    new = colours(200, 1) if run == "classes" else houses(200, 1)
    folder = request.getfixturevalue(run)
    command("export", folder, "--method", method, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    given = {entry.name: new[entry.name].to_numpy() for entry in session.get_inputs()}
    column = "confidence" if run == "classes" else "conformal_upper"
    expected = Predictor(folder, method=method).predict(new)[column]
    np.testing.assert_allclose(session.run([column], given)[0], expected, rtol=1e-4)


@pytest.mark.long
def test_the_network_of_a_blend_exports_its_weights_and_new_data_scores_all_of_it(
    numbers, tmp_path
):
    command("export", numbers, "--out", tmp_path / "w.safetensors", "--draws", 1)
    assert all("head.weight" in load_file(file) for file in tmp_path.glob("*.safetensors"))
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    houses(200, 2, noise=40).to_csv(tmp_path / "new.csv", index=False)
    command("evaluate", numbers, "--data", tmp_path / "new.csv", "--recalibrate")
    (evaluation,) = (numbers / "evaluations").iterdir()
    results = results_of(evaluation)
    assert {"blend", "gradient_boosting"} <= results["test"].keys()
    assert results["default_method"] == results_of(numbers)["default_method"]


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        ["model.name=tabular", "--log-target"],  # one Gaussian
        ["swag.mode=forked", "swag.chains=1"],  # a validation split
        ["--time", "day"],  # chains that are scored on nothing
        ["--weight", "w"],
    ],
)
def test_the_trees_learn_with_each_kind_of_split_and_target(tmp_path, settings):
    table = houses(400, 0).assign(day=np.arange(400) // 2, w=[1, 3] * 200)
    run = fit(table, tmp_path, "train.epochs=2", *settings, target="price")
    new = houses(500, 1).assign(day=199, w=1)
    frame = Predictor(run, method="gradient_boosting").predict(new)
    assert ((frame["mean"] - new.price) ** 2).mean() ** 0.5 < 32  # the noise is 20


@pytest.mark.long
def test_a_wide_table_s_few_useful_columns_are_found_without_shuffling_each(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 300))).add_prefix("c")
    run = fit(table.assign(y=table.c7 + table.c251 > 0), tmp_path, "train.epochs=2")
    importance = results_of(run)["importance"]
    assert set(list(importance)[:2]) == {"c7", "c251"} and len(importance) <= 128


def test_the_trees_are_compared_by_the_figures_that_the_table_shows(classes):
    results = results_of(classes)
    nll = {name: metrics["nll"] for name, metrics in results["validation"].items()}
    gain = nll["gradient_boosting"] - nll["blend"]
    assert results["verdict"]["over_rival"]["gain"] == pytest.approx(gain)
