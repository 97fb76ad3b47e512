"""`evaluate --data`, `predict --max-error` and `compare`, on one run of a table and one of images."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from swag_dist import Predictor, SwagError
from swag_dist.training.config.stored import folder_of
from tests.support.runs import command, complete, houses, image_arrays, results_of, small

QUICK = ["swag.start_epoch=5", "train.epochs=10", "evaluate.num_samples=5", "--no-ray"]
QUICK += ["model.name=tabular", "swag.mode=forked", "baselines.boosting=false"]  # one Gaussian


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        houses(3000, 0).to_csv("h.csv", index=False)
        sizes = ["--validation-size", 1200]
        command("pack", "h.csv", "--target", "price", "--drop", "id", *sizes, "--out", "packed")
        for name, settings in {"a": [], "b": ["train.lr=1e-5", "swag.lr=1e-5"]}.items():
            place = ["run.storage=runs", f"run.name={name}", "tracking.enabled=false"]
            command("train", "tabular-regression", *place, *settings, *QUICK)
    shutil.rmtree(folder / "packed")  # none of this needs the training data
    return folder


@pytest.fixture
def said(trained, tmp_path, monkeypatch, capsys):
    """Work in a copy of the runs. Gives what has been printed since the last call, on one line."""
    monkeypatch.chdir(shutil.copytree(trained / "runs", tmp_path / "runs"))
    return lambda: " ".join("".join(capsys.readouterr()).split())


def nll_of(run, table):
    frame = Predictor(run).predict(table)
    return -stats.norm(frame["mean"], frame["std"]).logpdf(table["price"]).mean()


@pytest.mark.automl
def test_data_like_the_training_data_is_scored_and_found_calibrated(said):
    before, new = Path("a/results.json").read_bytes(), houses(500, 1)
    new.to_csv("new.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    command("evaluate", "a", "--data", "new.csv")
    results = results_of("a/evaluations/1")
    assert results["test"]["swag_calibrated"]["nll"] == pytest.approx(nll_of("a", new), abs=1e-5)
    assert "is still calibrated" in said()
    assert Path("a/results.json").read_bytes() == before


@pytest.mark.automl
def test_noisier_data_is_found_overconfident_and_recalibrating_mends_it(said):
    houses(1000, 1, noise=40).to_parquet("noisy.parquet")
    command("evaluate", "a", "--data", "noisy.parquet")
    assert "it is overconfident" in said()
    command("evaluate", "a", "--data", "noisy.parquet", "--recalibrate")
    results, fresh = results_of("a/evaluations/2"), houses(2000, 2, noise=40)
    assert results["data"]["examples"] == {"validation": 500, "test": 500}
    assert nll_of("a/evaluations/2", fresh) < nll_of("a", fresh) - 0.4
    frame = Predictor("a/evaluations/2").predict(fresh)
    covered = fresh["price"].between(frame["conformal_lower"], frame["conformal_upper"]).mean()
    assert covered == pytest.approx(0.9, abs=0.06)
    command("evaluate", "a", "--data", "noisy.parquet", "--recalibrate", "--replace")
    assert nll_of("a", fresh) == nll_of("a/evaluations/2", fresh)
    command("inspect", "a")


@pytest.mark.automl
def test_a_few_rows_say_that_they_can_t_tell(said):
    houses(3, 1).to_csv("few.csv", index=False)
    command("evaluate", "a", "--data", "few.csv")
    assert "can't be told whether it is still calibrated" in said()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (houses(9, 1).drop(columns="price"), "no column 'price'"),
        (houses(9, 1).assign(price=[1] * 8 + [None]), "line 10.*'price' is missing"),
        (houses(0, 1), "no examples"),
    ],
)
@pytest.mark.automl
def test_bad_data_is_named_and_leaves_no_evaluation(said, table, message):
    table.to_csv("bad.csv", index=False)
    with pytest.raises(SwagError, match=message):
        command("evaluate", "a", "--data", "bad.csv")
    assert not Path("a/evaluations").exists()


def test_arrays_image_folders_and_packed_data_give_the_run_s_own_test_scores(images, tmp_path):
    config = small(images, tmp_path, {"evaluate.max_passes": 3, "distill.epochs": 1})
    expected, run = complete(config)["test"], Path(folder_of(config).root.base)
    x, y = image_arrays(301, 1)
    np.savez(tmp_path / "a.npz", x=x, labels=y.astype(float))
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    for number, source in enumerate([tmp_path / "a.npz", tmp_path / "photos", images], 1):
        command("evaluate", run, "--data", source)
        scored = results_of(run / f"evaluations/{number}")["test"]
        assert {"swag_cascade", "swag_distilled", "swag_calibrated"} <= set(scored)
        for method, metrics in scored.items():
            assert metrics == pytest.approx(expected[method], abs=1e-5)
    (tmp_path / "photos/2").rename(tmp_path / "photos/cat")
    with pytest.raises(SwagError, match="has the class 'cat'"):
        command("evaluate", run, "--data", tmp_path / "photos")


@pytest.mark.automl
def test_max_error_adds_review_and_states_its_promise(said):
    (new := houses(2000, 1)).to_csv("new.csv", index=False)
    command("predict", "a", "new.csv", "--out", "out.csv", "--max-error", 45)
    frame = pd.read_csv("out.csv")
    assert frame["review"].dtype == bool
    assert ((frame["mean"] - new["price"]).abs() <= 45)[~frame["review"]].mean() >= 0.9
    assert "With 95% confidence" in said()
    with pytest.raises(SwagError, match="can't show"):
        command("predict", "a", "new.csv", "--out", "other.csv", "--max-error", 2)
    assert not Path("other.csv").exists()


@pytest.mark.automl
def test_compare_shows_what_differs_and_pairs_only_the_same_examples(said):
    command("compare", "a", "b")
    text = said()
    assert "train.lr" in text and "train.epochs" not in text
    gap = [results_of(run)["test"]["swag_calibrated"]["nll"] for run in "ab"]
    assert f"b is worse: its NLL is {gap[1] - gap[0]:.3f} above a (95% interval" in text
    houses(300, 1).to_csv("new.csv", index=False)
    for run in "ab":
        command("evaluate", run, "--data", "new.csv")
    said()
    command("compare", "a", "b/evaluations/1")
    assert "scored on different examples" in said()
    command("compare", "b/evaluations/1", "a/evaluations/1")
    assert "a/evaluations/1 is better" in said()
