"""`swag-dist fit`, from a user's table to predictions."""

import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor, SwagError
from swag_dist.training.config.stored import open_run
from tests.support.runs import cli, command, houses, results_of

pytestmark = pytest.mark.long

QUICK = ["tracking.enabled=false", "baselines.boosting=false", "evaluate.num_samples=5"]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fit(table, *arguments):
        table.to_csv("t.csv", index=False)
        command("fit", "t.csv", *arguments, *QUICK)
        return results_of("runs/t")

    return fit


def charges(count, seed):
    """Never negative, skewed, and with two peaks for smokers."""
    generator = np.random.default_rng(seed)
    age, smokes = generator.uniform(18, 65, count).round(2), generator.random(count) < 0.3
    is_ill = smokes & (generator.random(count) < 0.5)
    cost = age * 20 * generator.lognormal(0, 0.5, count) + 20_000 * is_ill
    return pd.DataFrame({"age": age, "smoker": np.where(smokes, "yes", "no"), "cost": cost})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    charges(500, 0).to_csv(folder / "charges.csv", index=False)
    return folder / "runs/charges", cli("fit", "charges.csv", "--target", "cost", cwd=folder)


def test_it_trains_on_every_row_and_ends_with_the_verdict_and_the_next_command(fitted):
    run, printed = fitted
    results, printed = results_of(run), " ".join(printed.split())
    assert results["data"]["examples"] == {"train": 500, "validation": 500} and not results["test"]
    assert "by always guessing the mean" in printed and "base_rate (ignores the inputs)" in printed
    assert "swag_diag" not in printed and "calibrating" not in printed
    assert printed.endswith(f"Next: swag-dist predict {run} NEW_DATA --out predictions.csv")
    assert "starting Ray" not in printed
    default = results["default_method"]
    assert results["verdict"]["allowance"] > 0 and results["validation"][default]["crps"] > 0
    assert results["by_category"][default].keys() == {"smoker = no", "smoker = yes"}
    assert "smoker = yes" in (run / "report.html").read_text()


def test_intervals_of_the_mixture_cover_new_rows_are_lopsided_and_never_negative(fitted):
    new = charges(4000, 1)
    frame = Predictor(fitted[0]).predict(new)
    assert 0.87 < new.cost.between(frame.conformal_lower, frame.conformal_upper).mean() < 0.94
    assert frame[["lower_95", "conformal_lower"]].min().min() >= 0
    others = frame[new.smoker == "no"]
    assert (others.upper_95 - others["mean"]).median() > 1.3 * (
        others["mean"] - others.lower_95
    ).median()


def test_quantiles_find_both_peaks(fitted, tmp_path):
    (new := charges(2000, 1)).to_csv(tmp_path / "new.csv", index=False)
    levels = ["--quantile", 0.25, "--quantile", 0.75]
    command("predict", fitted[0], tmp_path / "new.csv", "--out", tmp_path / "out.csv", *levels)
    frame = pd.read_csv(tmp_path / "out.csv")
    assert (new.cost < frame["quantile_0.75"]).mean() == pytest.approx(0.75, abs=0.06)
    smokers = frame[new.smoker == "yes"].median(numeric_only=True)
    assert smokers["quantile_0.25"] < 2000 and smokers["quantile_0.75"] > 18_000
    with pytest.raises(SwagError, match="between 0 and 1"):
        Predictor(fitted[0], quantiles=[90])


def test_the_model_s_uncertainty_grows_far_from_the_data(fitted):
    frame = Predictor(fitted[0]).predict({"age": [40, 400], "smoker": ["no", "no"]})
    assert frame.model_uncertainty[1] > 10 * frame.model_uncertainty[0]


def test_train_goes_on_from_the_run_s_config_and_other_data_is_refused(fitted, monkeypatch, capsys):
    monkeypatch.chdir(fitted[0].parents[1])
    command("train", fitted[0] / "config.yaml", "--no-ray")
    command("fit", "charges.csv", "--target", "cost")
    assert capsys.readouterr().out.count("has already finished") == 2
    with pytest.raises(SwagError, match="fitted to other data, or with other options"):
        command("fit", "charges.csv", "--target", "age")


def test_labels_by_coin_flip_end_at_the_base_rate(fit):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(300, 8))).assign(y=generator.random(300) < 0.2)
    results, share = fit(table, "--target", "y"), table.y.mean()
    entropy = -share * np.log(share) - (1 - share) * np.log(1 - share)
    assert results["validation"][results["default_method"]]["nll"] < entropy + 0.005
    assert Predictor("runs/t").predict(table).probability_True.std() < 0.03


def test_epochs_that_the_user_sets_hold_and_a_test_file_is_scored(fit):
    houses(60, 1).to_csv("test.csv", index=False)
    results = fit(
        houses(100, 0), "--target", "price", "--test", "test.csv", "--log-target", "train.epochs=6"
    )
    assert (
        results["data"]["examples"]["test"] == 60 and results["default_method"] in results["test"]
    )
    assert results["cost"]["swa"]["epochs"] == 6 and not open_run("runs/t")[1].train.stop_early
    assert "median" in Predictor("runs/t").columns


def test_weights_count_in_the_loss_the_metrics_and_the_calibration(fit):
    generator = np.random.default_rng(0)
    y = generator.random(400) < 0.5
    table = pd.DataFrame({"x": generator.normal(size=400), "y": y, "w": np.where(y, 9, 1)})
    results = fit(table, "--target", "y", "--weight", "w")
    share = table.w[y].sum() / table.w.sum()
    assert results["validation"][results["default_method"]]["accuracy"] == pytest.approx(
        share, abs=0.01
    )
    frame = Predictor("runs/t").predict(table[["x"]])
    assert frame.probability_True.mean() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("weight", [-1, None])
def test_a_bad_weight_is_named(fit, weight):
    table = houses(50, 0).assign(w=[1] * 7 + [weight] + [1] * 42)
    with pytest.raises(SwagError, match="line 9 needs a weight of 0 or more in 'w'"):
        fit(table, "--target", "price", "--weight", "w")


def test_free_text_and_other_columns_are_both_used(fit):
    generator, table = np.random.default_rng(0), houses(300, 0, noise=5)
    has_pool = generator.random(300) < 0.5
    notes = [
        f"a house with a {'Pool' if pool else 'yard'}, no. {i}" for i, pool in enumerate(has_pool)
    ]
    fit(table.assign(notes=notes, price=table.price + 200 * has_pool), "--target", "price")
    new = {"area": [100, 100, 150], "city": ["Oslo"] * 3, "notes": ["a yard", "a pool!", "a yard"]}
    np.testing.assert_allclose(Predictor("runs/t").predict(new)["mean"], [400, 600, 550], atol=50)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["data.source=x"], "from its first argument"), (["train.epoch=3"], "train.epochs")],
)
def test_a_wrong_setting_is_refused_before_any_packing(fit, tmp_path, arguments, message):
    with pytest.raises(SwagError, match=message):
        fit(houses(50, 0), "--target", "price", *arguments)
    assert not (tmp_path / "runs").exists()
