"""The CUDA path on a pretend GPU, which finds tensors on the wrong device and counts the host's waits."""

import numpy as np
import pandas as pd
import pytest
import torch

from swag_dist import SWAG, Predictor, calibrate
from swag_dist.training.trainer import POLL_STEPS, Hook
from tests.support.pretend_gpu import pretend_gpu
from tests.support.runs import CNN, command, houses, image_arrays, results_of, small, trainer

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one"),
    pytest.mark.long,
]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.numpy(),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_it_raises_where_cuda_would(mistake):
    with pretend_gpu() as counts:
        x = torch.ones(3).cuda()
        assert (
            x * torch.tensor(2.0)
        ).device.type == "cuda" and x.cpu().numpy().sum() == x.sum().item()
        assert counts == {"uploads": 1, "downloads": 1, "waits": 3}
        with pytest.raises((RuntimeError, TypeError)):
            mistake(x)


def test_a_job_and_its_predictions_equal_the_cpu_s(images, tmp_path):
    more = {
        "data.augment": {"crop": 1, "flip": True},
        "distill.epochs": 1,
        "evaluate.max_passes": 3,
    }
    more |= {"evaluate.num_samples": 3, "baselines.methods": ["sgd"], "swag.validate_mean": True}
    (tmp_path / "c.yaml").write_text(small(images, tmp_path, CNN | more).model_dump_json())
    x = image_arrays(20, 3)[0]
    command("train", tmp_path / "c.yaml", "run.name=cpu", "--no-ray")
    with pretend_gpu() as counts:
        command("train", tmp_path / "c.yaml", "run.name=gpu", "scaling.device=cuda", "--no-ray")
        frame = Predictor(tmp_path / "gpu", device="cuda").predict(x)
    assert counts["uploads"] > 100 and not results_of(tmp_path / "gpu")["failures"]
    pd.testing.assert_frame_equal(frame, Predictor(tmp_path / "cpu").predict(x), atol=1e-3)


def test_a_table_is_fitted_in_folds_and_predicted(tmp_path):
    houses(100, 0).to_csv(tmp_path / "t.csv", index=False)
    settings = ["swag.chains=2", "train.epochs=4", "evaluate.num_samples=2"]
    with pretend_gpu():
        command(
            "fit",
            tmp_path / "t.csv",
            "--target",
            "price",
            f"run.storage={tmp_path}",
            "tracking.enabled=false",
            *settings,
        )
        frame = Predictor(tmp_path / "t", device="cuda").predict(houses(5, 1))
    pd.testing.assert_frame_equal(frame, Predictor(tmp_path / "t").predict(houses(5, 1)), rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_no_training_step_makes_the_host_wait_between_two_looks_at_the_loss(
    images, tmp_path, optimizer
):
    changes = {"train.optimizer": optimizer, "train.batch_size": 8}
    changes |= {
        "data.augment.flip": True,
        "train.epochs": 2,
        "swag.start_epoch": 0,
        "swag.every": 0.1,
        "tracking.log_every": 3,
    }
    waits = {}

    class Count(Hook):
        def after_step(self, trainer):
            waits[trainer.step] = counts["waits"]

    with pretend_gpu() as counts:
        training = trainer(small(images, tmp_path, CNN | changes), device="cuda:0")
        training.hooks = [Count(), *training.hooks]
        training.run()
    assert waits[2 * POLL_STEPS - 1] == waits[POLL_STEPS + 1] > 0


@pytest.mark.parametrize("offload", [False, True])
def test_the_library_collects_and_calibrates(tmp_path, offload):
    x = torch.randn(120, 4)
    batches = [(part, (part[:, 0] > 0).long()) for part in x.split(40)]
    with pretend_gpu():
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2)
        swag = SWAG(model := torch.nn.Sequential(*layers).cuda(), offload=offload)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for inputs, y in batches:
            torch.nn.functional.cross_entropy(model(inputs.cuda()), y.cuda()).backward()
            optimizer.step()
            swag.collect()
        calibrate(
            model,
            swag.posterior(),
            validation=batches,
            refresh=batches,
            out=tmp_path,
            num_samples=3,
        )
        on_gpu = Predictor(tmp_path, model=model, device="cuda").predict(x)
    on_cpu = Predictor(tmp_path, model=torch.nn.Sequential(*layers)).predict(x)
    np.testing.assert_allclose(on_gpu.confidence, on_cpu.confidence, rtol=1e-4)
