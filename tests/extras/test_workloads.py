"""The workloads of images and of LoRA. The latter has a tiny GPT-2 with the real tokenizer."""

import numpy as np
import pytest
import torch

from swag_dist import Predictor
from tests.support import workloads
from tests.support.runs import command, results_of
from tests.support.workloads import WORKLOADS, workload

pytestmark = pytest.mark.extras
QUIET = ["tracking.enabled=false", "evaluate.num_samples=2", "evaluate.scales=[]", "--no-ray"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    settings = transformers.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, n_positions=64, initializer_range=0.2
    )
    transformers.GPT2LMHeadModel(settings).save_pretrained(folder)
    return folder


@pytest.fixture(params=["images", "lora"])
def case(request):
    if request.param == "images":
        return "images", ["train.epochs=3", "swag.start_epoch=2"]
    return "lora", [
        f"model.args.base={request.getfixturevalue('base')}",
        "train.batch_size=4",
        "data.args.size=160",
    ]


def test_the_losses_are_the_script_s(case, tmp_path):
    name, overrides = case
    workloads.assert_the_script_s_losses(
        name, workload(name, tmp_path, *overrides, "data.loader_threads=0")
    )


def test_a_killed_job_resumes_exactly_and_also_on_two_workers(case, tmp_path):
    workloads.assert_resumes(case[0], tmp_path, case[1])


IMAGES_WITHOUT_US = """
import images, safetensors.torch, torch
model = images.build_model().eval()
model.load_state_dict(safetensors.torch.load_file(sys.argv[1]))
test = images.datasets()["test"]
torch.save(model(torch.stack([test[row][0] for row in range(len(test))])).softmax(1).detach(), sys.argv[2])
"""


def test_exported_weights_give_the_swa_outputs_without_swag_dist(tmp_path):
    short = ["train.epochs=2", "swag.start_epoch=1", f"run.storage={tmp_path}"]
    command("train", WORKLOADS / "images.yaml", *short, *QUIET)
    command("export", tmp_path / "images", "--out", tmp_path / "w.safetensors", "--trust-code")
    workloads.run_without_swag_dist(
        IMAGES_WITHOUT_US, tmp_path / "w.safetensors", tmp_path / "found.pt"
    )
    predictor = Predictor(tmp_path / "images", method="swa", trust_code=True)
    import images

    expected = predictor.predict(images.datasets()["test"]).filter(like="probability_")
    assert np.abs(expected.to_numpy() - torch.load(tmp_path / "found.pt").numpy()).max() < 1e-5


ADAPTER_WITHOUT_US = """
import lora, peft, torch
model, found = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).eval(), []
for example in lora.datasets(size=160)["test"]:
    batch = lora.collate([example])
    found.append((-model(**batch).loss.item(), int((batch["labels"] != -100).sum())))
torch.save(found, sys.argv[2])
"""


def test_only_the_response_is_scored_and_peft_loads_the_adapter_without_swag_dist(base, tmp_path):
    settings = [f"model.args.base={base}", "data.args.size=160", f"run.storage={tmp_path}"]
    command("train", WORKLOADS / "lora.yaml", *settings, *QUIET)
    command("export", run := tmp_path / "lora", "--out", f"{tmp_path}/adapter/", "--trust-code")
    workloads.run_without_swag_dist(ADAPTER_WITHOUT_US, tmp_path / "adapter", tmp_path / "found.pt")
    means, tokens = np.transpose(torch.load(tmp_path / "found.pt"))
    predictor = Predictor(run, method="swa", trust_code=True)
    import lora

    frame = predictor.predict(test := lora.datasets(size=160)["test"])
    assert (
        list(frame.tokens) == list(tokens)
        and np.abs(frame.log_likelihood / tokens - means).max() < 1e-5
    )
    assert results_of(run)["test"]["swa"]["nll"] == pytest.approx(
        -np.average(means, weights=tokens), abs=1e-5
    )
    batch = lora.collate([test[row] for row in range(3)])
    assert np.allclose(predictor.predict(batch).log_likelihood, frame.log_likelihood[:3], atol=1e-4)
    stored = sum(file.stat().st_size for file in run.rglob("*.arrow"))
    assert stored < 1.2 * (base / "model.safetensors").stat().st_size
