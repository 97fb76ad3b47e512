"""`export` to safetensors."""

import numpy as np
import pytest
import safetensors.torch
import torch

from swag_dist import Predictor, SwagError
from tests.support import lab
from tests.support.runs import command, complete, on_datasets


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    complete(on_datasets(storage := tmp_path_factory.mktemp("runs")))
    return storage / "run"


def test_the_model_itself_loads_the_swa_weights_and_an_export_replaces_only_its_own(run, tmp_path):
    for _ in range(2):
        command("export", run, "--out", tmp_path / "w.safetensors", "--draws", 2, "--trust-code")
    assert sorted(file.stem for file in tmp_path.iterdir()) == ["w", "w-draw-0", "w-draw-1"]
    model, x = lab.net().eval(), torch.randn(9, 4)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "w.safetensors"))
    expected = Predictor(run, method="swa", trust_code=True).predict(x).probability_high
    assert np.allclose(model(x).softmax(1)[:, 1].detach(), expected, atol=1e-5)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(SwagError, match="isn't an earlier export"):
        command("export", run, "--out", tmp_path / "w.safetensors", "--trust-code")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["w.pt"], "should end in .safetensors, .onnx or /"),
        (["folder/"], "is for a Hugging Face or PEFT model"),
        (["w.safetensors", "--draws", 6], "has 5 draws"),
        (["w.safetensors", "--draws", 1, "--method", "swa"], "swa has no draws"),
        (["w.onnx", "--draws", 2], "takes no --draws"),
    ],
)
def test_what_can_t_be_exported_is_refused_and_nothing_is_written(
    run, tmp_path, monkeypatch, words, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SwagError, match=message):
        command("export", run, "--trust-code", "--out", *words)
    assert not list(tmp_path.iterdir())
