"""The worked examples on real pretrained models, which come from huggingface.co."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from swag_dist import Posterior, Predictor
from swag_dist.training.models.paper import resnet152
from tests.support.runs import ROOT, cli, command, results_of

pytestmark = pytest.mark.extras
QUICK = [
    "--no-ray",
    "tracking.enabled=false",
    "evaluate.num_samples=3",
    "evaluate.scales=[]",
    "swag.max_rank=4",
]


def test_a_pretrained_resnet_learns_stripes_with_swag_on_its_last_layers(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for name in ("across", "down"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(50):
            wave = np.sin(np.arange(64) * generator.uniform(0.3, 1))[
                :, None
            ] * 80 + generator.normal(128, 15, (64, 64))
            image = (wave if name == "across" else wave.T).clip(0, 255).astype(np.uint8)
            Image.fromarray(image).save(tmp_path / "photos" / name / f"{index}.png")
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    command("pack", "photos", "--out", "packed")
    command(
        "train",
        "pretrained-image",
        f"model.weights={weights}",
        "data.image_size=64",
        "train.epochs=6",
        *QUICK,
    )
    assert results_of("runs/pretrained-image")["test"]["swag"]["accuracy"] >= 0.9
    assert (
        Posterior.load("runs/pretrained-image/posterior").size == 2 * (512 * 512 * 9 + 1024) + 1026
    )
    command("predict", "runs/pretrained-image", "photos/down", "--out", "p.csv", "--trust-code")
    assert (pd.read_csv("p.csv")["label"] == "down").mean() >= 0.9


def test_a_hugging_face_classifier_learns_sentiment_with_swag_on_its_last_layers(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    words = {
        "good": "great lovely superb excellent wonderful",
        "bad": "awful boring terrible dreadful poor",
    }
    things = "film book meal hotel concert show trip album lecture game".split()  # noqa: SIM905
    rows = [
        (f"{start} {thing} was {word}", label)
        for label, listed in words.items()
        for start, thing, word in itertools.product(("The", "I think that"), things, listed.split())
    ]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("reviews.csv")
    pd.DataFrame({"text": ["What a superb play", "A dreadful play"]}).to_csv("new.csv")
    for name in ("reviews", "new"):
        subprocess.run(
            [sys.executable, ROOT / "configs/text_classifier.py", f"{name}.csv", f"{name}.npz"],
            check=True,
        )
    command("pack", "reviews.npz", "--out", "packed")
    command("train", "token-ids", "train.epochs=4", *QUICK)
    assert results_of("runs/token-ids")["test"]["swag"]["accuracy"] >= 0.9
    assert Posterior.load("runs/token-ids/posterior").size < 2e6
    assert list(Predictor("runs/token-ids", trust_code=True).predict("new.npz")["label"]) == [
        "good",
        "bad",
    ]


def test_our_resnet152_computes_what_torchvision_s_does():
    import torchvision

    theirs, ours, x = (
        torchvision.models.resnet152(),
        resnet152((3, 64, 64), 1000),
        torch.randn(4, 3, 64, 64),
    )
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))


def test_raw_text_trains_with_lora_and_is_predicted_and_served_without_the_hub(
    tmp_path, monkeypatch
):
    import mlflow

    monkeypatch.chdir(tmp_path)
    words = {"good": "great lovely superb excellent", "bad": "awful boring terrible dreadful"}
    rows = [
        {"review": f"{'Well, you know, ' * padding}the {thing} was {word}", "label": label}
        for label, listed in words.items()
        for padding, thing, word in itertools.product(
            (0, 1, 5), ("film", "meal", "trip", "book"), listed.split()
        )
    ]
    pd.DataFrame(rows).to_json("reviews.jsonl", orient="records", lines=True)
    model = "sentence-transformers/all-MiniLM-L6-v2"
    command(
        "pack",
        "reviews.jsonl",
        "--text",
        "review",
        "--tokenizer",
        model,
        "--target",
        "label",
        "--out",
        "packed",
    )
    settings = ["train.epochs=3", "swag.start_epoch=1", "train.batch_size=8", "model.args.layers=2"]
    command(
        "train",
        "text-classifier",
        *settings,
        "--no-ray",
        "evaluate.num_samples=3",
        "swag.max_rank=4",
    )
    run, texts = "runs/text-classifier", ["What a superb play", "A dreadful play. " * 300, "Meh."]
    assert results_of(run)["test"]["swag"]["accuracy"] >= 0.9
    assert Posterior.load(f"{run}/posterior").size == 2 * 8 * (4 * 768 + 2 * 1920) + 770

    predictor, widths = Predictor(run), []
    together = predictor.predict(texts)
    assert list(together["label"][:2]) == ["good", "bad"]
    predictor.stored.model.encoder.register_forward_pre_hook(
        lambda _, args, named: widths.append(tuple(named["input_ids"].shape)), with_kwargs=True
    )
    predictor.predict(texts)
    assert set(widths) == {(2, 6), (1, 512)}  # the short ones aren't padded to the long one
    assert predictor.predict(texts[2:])["confidence"][0] == pytest.approx(
        together["confidence"][2], abs=1e-4
    )
    logged = next(tmp_path.rglob("MLmodel")).parent
    assert "peft==" in (logged / "requirements.txt").read_text()
    served = mlflow.pyfunc.load_model(str(logged)).predict(pd.DataFrame({"review": texts}))
    assert list(served["label"]) == list(together["label"])
    pd.DataFrame({"review": texts}).to_csv("new.csv")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    cli("predict", run, "new.csv", "--out", "out.csv", env=offline)
    assert list(pd.read_csv("out.csv")["label"]) == list(together["label"])
