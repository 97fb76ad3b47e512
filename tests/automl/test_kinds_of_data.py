"""From raw files to predictions, for each kind of target and input."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from swag_dist import Predictor, SwagError
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.segmentation import Segmentation
from tests.automl.tables.test_tables import messy
from tests.support.runs import command, data_of, recipe, results_of, small

QUICK = ["run.name=r", "train.epochs=12", "swag.start_epoch=6", "evaluate.num_samples=4"]
QUICK += ["evaluate.scales=[]", "swag.max_rank=3", "tracking.enabled=false", "--no-ray"]
X = np.random.default_rng(0).normal(size=(1500, 4))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(table, recipe, *flags, header=True, settings=()):
    """The last 300 rows are the test set. Returns its predictions and its results."""
    table[:-300].to_csv("train.csv", index=False, header=header)
    table[-300:].to_csv("test.csv", index=False, header=header)
    command("pack", "train.csv", "--test", "test.csv", *flags, "--out", "packed")
    command("train", recipe, "swag.chains=2", "baselines.boosting=false", *settings, *QUICK)
    command("predict", "runs/r", "test.csv", "--out", "out.parquet")
    return pd.read_parquet("out.parquet"), results_of("runs/r")["test"]["multiswag_calibrated"]


def test_a_messy_table_is_predicted_from_as_it_was_packed_and_new_values_are_marked(capsys):
    table = messy(800)
    table["price"] = np.where(table["unit"] == "W", "dear", "cheap")
    frame, results = trained(table, "tabular-classification", "--target", "price")
    chances = np.where(
        table["price"][-300:] == "dear", frame["probability_dear"], frame["probability_cheap"]
    )
    assert (
        -np.log(chances).mean() == pytest.approx(results["nll"], abs=1e-5)
        and results["accuracy"] > 0.98
    )
    assert (
        frame["unseen"].sum() == 2 and "2 of the rows have what training" in capsys.readouterr().err
    )
    rows = {"day": [pd.Timestamp("2024-03-05"), "5 Mar 2024", "05.03.2024"], "shop": [1, 1, None]}
    odd = Predictor("runs/r").predict(rows | {"size": [None, "NA", 0.1], "unit": ["w"] * 3})
    assert odd["confidence"][0] == pytest.approx(odd["confidence"][1]) and list(odd["unseen"]) == [
        False,
        False,
        True,
    ]


def test_a_log_target_comes_back_in_its_own_units_from_a_table_without_a_header():
    table = pd.DataFrame({"a": X[:, 0], "y": np.exp(10 + X[:, 0] + 0.2 * X[:, 1]), "b": X[:, 2]})
    flags = ["--no-header", "--target", 2, "--log-target"]
    frame, results = trained(
        table, "tabular-regression", *flags, header=False, settings=["model.name=tabular"]
    )
    temperature = results_of("runs/r")["fitted"]["multiswag_calibrated"]["temperature"]
    y, ratio = table["y"][-300:].to_numpy(), frame["total_uncertainty"] / frame["mean"] ** 2
    variance = np.log1p(ratio / temperature)  # of the logarithm, before the temperature
    law = stats.lognorm(np.sqrt(temperature * variance), scale=frame["mean"] / np.exp(variance / 2))
    assert np.allclose(law.median(), frame["median"], rtol=0.1)
    assert -law.logpdf(y).mean() == pytest.approx(results["nll"], abs=1e-4)
    assert metrics.root_mean_squared_error(y, frame["mean"]) == pytest.approx(
        results["rmse"], rel=1e-4
    )
    assert ((frame["conformal_lower"] < y) & (y < frame["conformal_upper"])).mean() > 0.75
    table[-300:].drop(columns="y").to_csv("new.csv", index=False, header=False)
    pd.testing.assert_frame_equal(Predictor("runs/r").predict("new.csv"), frame)


def test_several_targets_each_get_their_own_interval():
    table = pd.DataFrame(
        {"a": X[:, 0], "u": 50 + 7 * X[:, 0] + X[:, 1], "v": (X[:, 2] / 5 - X[:, 0]) / 1e3}
    )
    flags, cheap = ["--target", "u", "--target", "v"], ["distill.epochs=1", "evaluate.max_passes=3"]
    frame, results = trained(table, "tabular-regression", *flags, settings=cheap)
    nll = sum(
        -stats.norm(frame[f"mean_{n}"], frame[f"std_{n}"]).logpdf(table[n][-300:]).mean()
        for n in "uv"
    )
    assert nll == pytest.approx(results["nll"], abs=1e-4)
    assert results["rmse_u"] < 1.3 and results["rmse_v"] < 2.6e-4
    command("evaluate", "runs/r", "--data", "test.csv")
    assert results_of("runs/r/evaluations/1")["test"]["multiswag_calibrated"] == pytest.approx(
        results, abs=1e-4
    )


def test_multilabel_scores_agree_with_scikit_learn():
    truth = X[:, :3] + 0.3 * X[:, 3:] > 0.3
    table = pd.DataFrame(X[:, :3], columns=list("xyz")).assign(
        tags=["|".join(np.array(list("abc"))[row]) for row in truth]
    )
    flags = ["--target", "tags", "--task", "multilabel"]
    frame, results = trained(table, "tabular-classification", *flags, settings=["distill.epochs=1"])
    p, y = frame.filter(like="probability_").to_numpy(), truth[-300:]
    assert results["nll"] == pytest.approx(
        sum(metrics.log_loss(y[:, i], p[:, i]) for i in range(3)), abs=1e-4
    )
    assert (
        results["f1"] == pytest.approx(metrics.f1_score(y, p > 0.5, average="micro"))
        and results["f1"] > 0.85
    )
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(y, p > 0.5))
    assert json.loads(frame["labels"][0]) == [
        name for name, probability in zip("abc", p[0], strict=True) if probability > 0.5
    ]
    assert "review" in Predictor("runs/r").predict("test.csv", max_error=0.6)


def test_a_recipe_follows_the_table_s_size_but_the_command_line_wins():
    pd.DataFrame({"a": np.tile(X[:, 0], 5), "y": np.tile(X[:, 1], 5)}).to_csv("t.csv", index=False)
    command("pack", "t.csv", "--target", "y", "--out", "packed")
    config = recipe("tabular-regression", "train.lr=0.3")
    assert (config.model.name, config.train.batch_size, config.train.lr) == ("tablenet", 128, 0.3)
    assert (
        config.train.stop_early
        and not recipe("tabular-regression", "swag.start_epoch=40").train.stop_early
    )


MODELS = """
from torch import nn

class Steps(nn.Module):
    def __init__(self, num_outputs):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4, sparse=True), nn.Linear(4, num_outputs)

    def forward(self, tokens):
        assert tokens.shape[1:] == (6, 3)
        return self.head(self.words(tokens[:, -1, 0]))
"""


def test_as_is_hands_sequences_of_ids_to_a_model_with_a_sparse_embedding():
    ids = np.random.default_rng(0).integers(20, size=(600, 6, 3))
    np.savez("d.npz", x=ids, y=ids[:, -1, 0] % 2)
    Path("sequences.py").write_text(MODELS)
    Path("c.yaml").write_text(
        "{data: {source: p}, model: 'sequences:Steps', train: {batch_size: 16, lr: 0.2}}"
    )
    command("pack", "d.npz", "--as-is", "--out", "p")
    command("train", "c.yaml", *QUICK)
    labels = Predictor("runs/r", trust_code=True).predict(ids)["label"].astype(int)
    assert (labels == ids[:, -1, 0] % 2).all()


def scenes(images, masks, count=40, seed=0):
    """A bright box (class 7) on a dark ground (0), under a strip without labels (255)."""
    generator = np.random.default_rng(seed)
    for folder in (images, masks):
        Path(folder).mkdir(parents=True)
    for index in range(count):
        mask, (top, left) = np.zeros((24, 32), np.uint8), generator.integers(2, 12, 2)
        mask[top : top + 10, left : left + 12] = 7
        image = generator.normal(60 + 20 * mask, 10).clip(0, 255).astype(np.uint8)
        mask[:2] = 255
        Image.fromarray(image).save(f"{images}/{index}.png")
        Image.fromarray(mask).convert("P" if index % 2 else "L").save(f"{masks}/{index}.png")


PACK_MASKS = ["--task", "segmentation", "--ignore", 255, "--out", "packed"]


@pytest.mark.usefixtures("with_figures")
def test_segmentation_trains_and_writes_a_mask_and_a_map_for_each_image():
    for seed, split in enumerate(("train", "val", "test")):
        scenes(f"raw/{split}", f"raw/{split}annot", 40 if split == "train" else 8, seed)
    command("pack", "raw", "--image-size", "16x12", *PACK_MASKS)
    settings = [
        "model.args.channels=[4, 8]",
        "data.augment.crop=1",
        "distill.epochs=1",
        "evaluate.max_passes=3",
    ]
    command("train", "segmentation", *settings, *QUICK)
    results = results_of("runs/r")
    assert results["test"]["swag_calibrated"]["miou"] > 0.75 and len(results["examples"]) == 3
    assert Path("runs/r/figures/examples.png").exists()
    command("predict", "runs/r", "raw/test", "--out", "out.csv")
    row = pd.read_csv("out.csv").iloc[3]
    mask, doubt, truth = (
        np.asarray(Image.open(f))
        for f in (row["mask"], row["uncertainty_map"], "raw/testannot/3.png")
    )
    assert mask.shape == doubt.shape == (24, 32) and (mask == truth)[2:].mean() > 0.9
    assert doubt[2:][(mask != truth)[2:]].mean() > doubt.mean()
    scenes("new/images", "new/masks", 8, seed=2)
    command("evaluate", "runs/r", "--data", "new")
    assert results_of("runs/r/evaluations/1")["test"]["swag"] == pytest.approx(
        results["test"]["swag"], abs=1e-4
    )


@pytest.mark.parametrize("augment", [{"flip": True, "crop": 5}, {"resized_crop": True}])
def test_augmentation_moves_an_image_and_its_mask_together(augment):
    scenes("raw/images", "raw/masks")
    command("pack", "raw", *PACK_MASKS)
    data = data_of(small(Path("packed").absolute(), "runs", {"data.augment": augment}))
    (batch,), plain = (
        data.loader("train").epoch(0, 32, 0, 1),
        next(data.loader("train").in_order(32)),
    )
    bright, labelled = batch["x"][:, 0] > 0.8, batch["y"] >= 0
    assert (bright == (batch["y"] == 1))[labelled].float().mean() > 0.98
    assert batch["y"].sum(0).ne(plain["y"].sum(0)).any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("raw/masks/3.png").unlink(), r"no partner: .*images/3\.png"),
        (
            lambda: Image.new("RGB", (32, 24), "red").save("raw/masks/3.png"),
            r"3\.png is a JPEG or has colours",
        ),
        (lambda: Image.new("L", (9, 9)).save("raw/masks/3.png"), "is 32×24, but its mask 9×9"),
    ],
)
def test_a_bad_mask_is_named(spoil, message):
    scenes("raw/images", "raw/masks", 12)
    spoil()
    with pytest.raises(SwagError, match=message):
        command("pack", "raw", *PACK_MASKS)
    assert not Path("packed").exists()


def test_segmentation_s_metrics_agree_with_scikit_learn():
    task = Segmentation(Arrays(inputs={}, classes=list("012"), target_shape=[5, 6]))
    generator = torch.Generator().manual_seed(0)
    logits, y = (
        torch.randn(7, 3, 5, 6, generator=generator),
        torch.randint(-1, 3, (7, 5, 6), generator=generator),
    )
    found = task.metrics(task.temper(task.statistics(logits), 0.5), y)
    p, labelled = (2 * logits).double().softmax(1).movedim(1, -1), y >= 0
    each = [
        metrics.log_loss(y[i][labelled[i]], p[i][labelled[i]], labels=[0, 1, 2]) for i in range(7)
    ]
    assert found["nll"] == pytest.approx(np.mean(each)) == task.loss(2 * logits, {"y": y}).item()
    assert found["miou"] == pytest.approx(
        metrics.jaccard_score(y[labelled], p[labelled].argmax(1), average="macro")
    )
    expected = multiclass_calibration_error(p[labelled], y[labelled], 3, n_bins=15).item()
    assert found["ece"] == pytest.approx(expected, abs=1e-6)
