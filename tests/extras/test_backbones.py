"""`fit` on photos and texts. The backbones are tiny and random, except where one comes from the hub."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.automl.backbones.embedding import Embedder
from swag_dist.core.store.location import Location
from swag_dist.training.config.load import validate
from swag_dist.training.config.stored import open_run
from swag_dist.training.data.kinds.images.kind import Images
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import pack
from swag_dist.training.data.shards import read_whole
from swag_dist.training.sources import open_data
from tests.extras.test_encoders import BERT, packed
from tests.support.runs import command, results_of

pytestmark = pytest.mark.extras
QUICK = ["tracking.enabled=false", "evaluate.num_samples=5", "train.epochs=8"]
COLOURS = {
    "red": (200, 40, 40),
    "green": (40, 200, 40),
    "blue": (40, 40, 200),
    "grey": (120, 120, 120),
}


def photo(colour, generator):
    pixels = generator.normal(colour + generator.normal(0, 12, 3), 20, (40, 56, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for folder, count in (("photos", 30), ("new", 8)):
        for name, colour in COLOURS.items():
            Path(folder, name).mkdir(parents=True)
            for index in range(count):
                photo(colour, generator).save(f"{folder}/{name}/{index}.png")
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **BERT)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")


def accuracy(run):
    frame = Predictor(run).predict("new")
    return (frame.label == [Path(file).parent.name for file in frame.file]).mean()


def test_features_are_computed_once_and_the_run_predicts_without_the_model_or_the_data(monkeypatch):
    embedded, embed = [], Embedder.__call__
    monkeypatch.setattr(
        Embedder,
        "__call__",
        lambda *arguments: embedded.append(len(arguments[1]["x"])) or embed(*arguments),
    )
    command("fit", "photos", "--test", "new", "model.backbone=vit", *QUICK)
    command(
        "train",
        "runs/photos/config.yaml",
        "run.name=again",
        "data.seed=1",
        "baselines.methods=[sgd]",
        "--no-ray",
    )
    assert sum(embedded) == 120 + 32
    for name in ("vit", "photos", "runs/_data"):
        shutil.rmtree(name)
    assert accuracy("runs/photos") > 0.75 and sum(embedded) == 120 + 2 * 32
    command("evaluate", "runs/photos", "--data", "new")
    assert sum(embedded) == 120 + 3 * 32
    nll = [
        results_of(run)["test"]["multiswag_calibrated"]["nll"]
        for run in ("runs/photos", "runs/photos/evaluations/1")
    ]
    assert nll[0] == pytest.approx(nll[1], abs=1e-4)
    odd = [Image.new("RGB", (30, 30), "white")]
    assert Predictor("runs/photos/evaluations/1", method="swa").predict(odd).unfamiliar[0]
    command("inspect", "runs/photos")


def test_training_photos_are_known_again_and_a_logged_model_predicts_the_same():
    import mlflow

    command("fit", "photos", "model.backbone=vit", *QUICK[1:])
    with pytest.raises(SwagError, match="Every example of photos has trained this run"):
        command("evaluate", "runs/photos", "--data", "photos")
    (folder,) = {file.parent for file in Path("runs/mlartifacts").rglob("MLmodel")}
    assert "transformers==" in (folder / "requirements.txt").read_text()
    images = [file.read_bytes() for file in Path("new/red").iterdir()]
    served = mlflow.pyfunc.load_model(str(folder)).predict(pd.DataFrame({"image": images}))
    pd.testing.assert_frame_equal(served, Predictor("runs/photos").predict(images))


@pytest.mark.parametrize(
    ("tune", "weights"), [("adapters", range(3500, 6000)), ("all", range(7000, 9000))]
)
def test_fine_tuning_starts_from_the_trained_head(tune, weights):
    slow = ["train.lr=1e-7", "data.augment.flip=true", "train.epochs=2", "swag.start_epoch=1"]
    command("fit", "photos", "model.backbone=vit", f"model.tune={tune}", *QUICK[:2], *slow)
    shutil.rmtree("vit")
    posterior = Posterior.load("runs/photos/posterior")
    assert posterior.size in weights and accuracy("runs/photos") > 0.9


def test_several_devices_share_the_shards(monkeypatch):
    monkeypatch.setattr(
        "swag_dist.automl.backbones.embedding._devices", lambda scaling: [torch.device("cpu")] * 2
    )
    command("pack", "photos", "--out", "packed")
    command("train", "pretrained-head", "model.backbone=vit", *QUICK, "--no-ray")
    assert len(list(Path("runs/_data").glob("features-*/*.tar"))) == 3
    assert accuracy("runs/pretrained-head") > 0.75


def test_timm_s_own_name_brings_its_size_crop_and_features():
    import timm

    command("fit", "photos", "--test", "new", "model.backbone=resnet18", *QUICK)
    predictor, model = (
        Predictor("runs/photos"),
        timm.create_model("resnet18", pretrained=True, num_classes=0).eval(),
    )
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        theirs = model(prepare(Image.open("new/red/0.png"))[None])
    ours = predictor.stored.taken(next(predictor.blocks("new/red/0.png")), [])["x"]
    assert torch.cosine_similarity(torch.from_numpy(ours), theirs) > 0.97
    assert results_of("runs/photos")["test"][predictor.method]["accuracy"] > 0.9


def reviews(count, seed):
    generator = np.random.default_rng(seed)
    word, price = generator.choice(["good", "bad"], count), generator.uniform(0, 10, count).round(2)
    texts = [
        " ".join([topic] * 5 + list(generator.choice(["film", "meal", "fine"], 8)))
        for topic in word
    ]
    return pd.DataFrame({"review": texts, "price": price, "stars": 5 * (word == "good") + price})


@pytest.mark.parametrize("more", [[], ["model.tune=adapters"]])
def test_text_and_the_other_columns_are_both_used_and_long_texts_are_counted(
    tmp_path, capsys, more
):
    packed(tmp_path, "bert", BERT | {"max_position_embeddings": 32, "initializer_range": 0.2})
    table, new = reviews(400, 0), reviews(50, 1)
    table.loc[:2, "review"] += [" film" * 40, " meal" * 40, " fine" * 40]
    table.to_csv("r.csv", index=False)
    options = ["--text", "review", "--target", "stars", "--validation-size", 0.1, "--test-size", 0]
    command("fit", "r.csv", *options, "model.backbone=m", *QUICK[:2], *more)
    assert "training texts are longer than the 32 tokens" in " ".join(
        capsys.readouterr().err.split()
    )
    predictor = Predictor("runs/r")
    assert (predictor.predict(new)["mean"] - new.stars).abs().mean() < 1.2
    with pytest.warns(UserWarning, match="1 of the texts are longer"):
        frame = predictor.predict({"review": ["good " * 99, new.review[0]], "price": [5, 5000]})
    assert frame.unseen.tolist() == [False, True] and frame.unfamiliar[1]


def test_reviews_start_from_the_default_encoder_with_nothing_set():
    words = {
        "good": ["great", "lovely", "superb", "excellent"],
        "bad": ["awful", "boring", "terrible", "poor"],
    }
    things = [
        "film",
        "book",
        "meal",
        "hotel",
        "concert",
        "show",
        "trip",
        "album",
        "lecture",
        "game",
    ]
    rows = [
        (f"The {thing} was {word}", label)
        for label in words
        for word in words[label]
        for thing in things
    ]
    pd.DataFrame(rows, columns=["review", "label"]).to_csv("reviews.csv")
    command("fit", "reviews.csv", "--text", "review", "--target", "label", "tracking.enabled=false")
    assert open_run("runs/reviews")[1].model.backbone == "sentence-transformers/all-MiniLM-L6-v2"
    frame = Predictor("runs/reviews").predict(
        ["The play was wonderful", "The play was dreadful", "Reset my PIN"]
    )
    assert frame.label[:2].tolist() == ["good", "bad"] and frame.unfamiliar[2]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "model.backbone=photos",
            r"can't be loaded: (?s:.*)hf download (?s:.*)model.backbone=null",
        ),
        ("model.backbone=m", "doesn't take images"),
        ("data.augment.flip=true", "needs model.tune=adapters or all"),
        ("model.tune=lora", "one of head, adapters, all"),
    ],
)
def test_what_can_t_work_is_refused_before_training(tmp_path, setting, message):
    packed(tmp_path, "bert", BERT)
    with pytest.raises(SwagError, match=message):
        command("fit", "photos", "model.backbone=vit", setting, *QUICK)
    assert not Path("runs/photos").exists()


def test_a_missing_extra_is_named_and_training_from_scratch_needs_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SwagError, match=r"swag-dist\[vision\].*model.backbone=null"):
        command("fit", "photos")
    command("fit", "photos", "model.backbone=null", *QUICK)
    assert accuracy("runs/photos") > 0.9


def test_a_cluster_s_workers_give_each_of_many_small_shards_its_own_features(monkeypatch):
    monkeypatch.setattr("swag_dist.automl.backbones.embedding._GROUP_EXAMPLES", 50)
    path = Path("photos")
    pack(
        Images.source(path, SourceOptions(), lambda *_: None),
        Location.of("packed"),
        shard_bytes=120_000,
    )
    config = validate({"data": {"source": "packed"}, "model": {"backbone": os.path.abspath("vit")}})

    def spread(function, items):
        return map(pickle.loads(pickle.dumps(function)), items)

    data = open_data(config, embedding=(spread, lambda *_: None)).shards
    embedder = Embedder(data.raw.spec, data.backbone_folder, torch.device("cpu"))
    photos, features = data.raw.splits["train"], data.splits["train"]
    assert len(photos.records) > 3
    for photo_shard, feature_shard in zip(photos.records, features.records, strict=True):
        examples, found = read_whole(photos, photo_shard), read_whole(features, feature_shard)
        np.testing.assert_allclose(found["x"], embedder(examples), atol=1e-5)
        assert found["y"].tolist() == examples["y"].tolist()
