"""The callbacks in the real trainers of Lightning and transformers."""

import json
import os
import runpy
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from swag_dist import Posterior, SwagError
from tests.support.dense import close, flatten
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, results_of

pytestmark = pytest.mark.extras

X = torch.randn(101, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


def fit_lightning(folder, resume=None, calibrates=False, stale=None, sharded=False, **options):
    """An epoch has 7 batches on each rank, and so 3 steps."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from swag_dist.integrations.lightning import SWAGCallback

    steps = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))

        def forward(self, x):
            return self.net(x)

        def configure_model(self):
            if sharded:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            groups = [
                {"params": self.net[:3].parameters(), "lr": 0.2},
                {"params": self.net[3].parameters()},
            ]
            optimizer = torch.optim.SGD(groups, 0.4, momentum=0.5)
            optimizer.register_step_post_hook(
                lambda optimizer, *_: steps.append(
                    ([g["lr"] for g in optimizer.param_groups], flatten(self))
                )
            )
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    ranks, placed = dist.get_world_size() if dist.is_initialized() else 1, {}
    if ranks > 1:
        placed = {"devices": ranks, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    if sharded:
        placed["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(ranks, 1)
    torch.manual_seed(0)
    rows = TensorDataset(X, Y)
    if calibrates:
        options |= {"validation": DataLoader(rows, 16), "num_samples": 3}
    swag = SWAGCallback(folder / "swag", **{"start_epoch": 2, "every": 2, "max_rank": 3} | options)
    if stale:  # as `trainer.test(ckpt_path=...)` leaves it
        swag.load_state_dict(torch.load(stale)["callbacks"]["SWAGCallback"])
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu", max_epochs=6, accumulate_grad_batches=3, callbacks=[swag, saving], logger=False,
        enable_progress_bar=False, enable_model_summary=False, **placed,
    ).fit(Model(), DataLoader(rows, 16 // ranks), ckpt_path=resume, weights_only=True)  # fmt: skip
    return steps, swag.results


def broken_and_unbroken(fit, folder, checkpoints):
    if dist.is_initialized():
        rank = str(dist.get_rank())
        os.environ |= {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "GROUP_RANK": "0",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
        }
        os.environ |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "1",
            "OMP_NUM_THREADS": "1",
        }  # the group exists
    unbroken = fit(folder / "unbroken", calibrates=True)
    for name in checkpoints:
        fit(folder / name, folder / "unbroken" / name)
    return unbroken


def check(fit, folder, ranks, checkpoints, collected):
    arguments = fit, folder, checkpoints
    steps, results = (
        on_ranks(2, broken_and_unbroken, *arguments)[0]
        if ranks == 2
        else broken_and_unbroken(*arguments)
    )
    posterior = Posterior.load(folder / "unbroken/swag/posterior")
    assert posterior.count == len(collected) and results["data"]["examples"] == {"validation": 101}
    close(posterior.mean, torch.stack([steps[step - 1][1] for step in collected]).mean(0))
    for name in checkpoints:
        assert torch.equal(
            Posterior.load(folder / name / "swag/posterior").sample(0), posterior.sample(0)
        )
    return [rates for rates, _ in steps]


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
def test_lightning_holds_the_rate_counts_steps_and_resumes_exactly(tmp_path, ranks, sharded):
    checkpoints = ["epoch=0.ckpt", "epoch=2.ckpt", "epoch=4.ckpt"]
    rates = check(
        partial(fit_lightning, sharded=sharded), tmp_path, ranks, checkpoints, range(8, 19, 2)
    )
    assert rates == [
        pytest.approx([0.2 * 0.9 ** min(6, step), 0.4 * 0.9 ** min(6, step)]) for step in range(18)
    ]


def test_defaults_a_given_rate_and_mistakes(tmp_path):
    steps, _ = fit_lightning(tmp_path, start_epoch=None, every=None, max_rank=4, lr=0.1)
    assert [rates == [0.05, 0.1] for rates, _ in steps] == [False] * 9 + [True] * 9
    assert Posterior.load(tmp_path / "swag/posterior").count == 4
    fit_lightning(tmp_path / "next", stale=tmp_path / "epoch=5.ckpt")
    assert Posterior.load(tmp_path / "next/swag/posterior").count == 6
    with (
        pytest.warns(UserWarning, match="no posterior"),
        pytest.warns(UserWarning, match="step 18 of 18"),
    ):
        fit_lightning(tmp_path / "late", start_epoch=6)
    for wrong, message in (
        ({"start_step": 3}, "not both"),
        ({"every": 0.5}, "whole number"),
        ({"validation": iter([])}, "is an iterator"),
        ({"validation": [], "num_sample": 1}, "num_samples"),
        ({"max_rnak": 3}, "`max_rnak` would go to calibrate"),
    ):
        with pytest.raises(SwagError, match=message):
            fit_lightning(tmp_path, **wrong)


def allow_fsdp_on_gloo():
    """accelerate shards only on accelerators, so the CPUs pass for one that nothing else here asks about."""
    import accelerate.state

    kinds = accelerate.DistributedType
    accelerate.state.DistributedType = SimpleNamespace(
        **dict(kinds.__members__) | {"MULTI_SDAA": kinds.MULTI_CPU}
    )
    return {
        "fsdp": True,
        "fsdp_config": {
            "version": 2,
            "transformer_layer_cls_to_wrap": ["BertLayer"],
            "state_dict_type": "SHARDED_STATE_DICT",
        },
    }


def fit_transformers(folder, resume=None, calibrates=False, sharded=False):
    """An epoch has 7 batches on each rank, and so 4 steps."""
    import peft
    import transformers

    from swag_dist.integrations.transformers import SWAGCallback

    fsdp = sharded and allow_fsdp_on_gloo()
    transformers.set_seed(0)
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=9, num_labels=3, **sizes)
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    rows, steps = [{"input_ids": [int(y), 5, 6], "labels": int(y)} for y in Y], []

    class Watch(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, optimizer, **__):
            steps.append((optimizer.param_groups[0]["lr"], flatten(model)))

    arguments = transformers.TrainingArguments(
        folder, max_steps=16, learning_rate=0.016, gradient_accumulation_steps=2, save_steps=3, logging_steps=1,
        per_device_train_batch_size=8 if dist.is_initialized() else 16, use_cpu=True, report_to=[], disable_tqdm=True,
        **(fsdp if sharded else {}),
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Watch()]
    )
    options = {"validation": trainer.get_eval_dataloader(), "num_samples": 3} if calibrates else {}
    trainer.add_callback(
        swag := SWAGCallback(folder / "swag", start_epoch=1, every=2, max_rank=3, **options)
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert sharded == any(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    return steps, swag.results


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
def test_transformers_holds_the_rate_counts_steps_and_resumes_exactly(tmp_path, ranks, sharded):
    checkpoints = ["checkpoint-3", "checkpoint-9", "checkpoint-12"]
    rates = check(
        partial(fit_transformers, sharded=sharded), tmp_path, ranks, checkpoints, range(6, 17, 2)
    )
    assert rates == pytest.approx([0.016, 0.015, 0.014, 0.013] + [0.012] * 12)
    last = tmp_path / "unbroken/checkpoint-15"
    assert (
        json.loads((last / "trainer_state.json").read_text())["log_history"][-1]["learning_rate"]
        == rates[-1]
    )
    if ranks == 1:
        (last / "swag").rename(
            tmp_path / "unbroken/swag-before-15"
        )  # as a kill during saving leaves it
        assert len(fit_transformers(tmp_path / "killed", last)[0]) == 1
        shutil.rmtree(tmp_path / "unbroken/swag-before-15")
        with pytest.raises(SwagError, match="can't go on from this checkpoint"):
            fit_transformers(tmp_path / "lost", last)


@pytest.mark.parametrize(
    ("script", "out"), [("with_lightning", "lightning-swag"), ("with_transformers", "lora-swag")]
)
def test_the_examples_run(tmp_path, monkeypatch, capsys, script, out):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(ROOT / f"examples/{script}.py"))
    assert results_of(out)["test"]["swag_calibrated"]["accuracy"] > 0.9
    assert "model_uncertainty" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["module", "data", "step", "no forward"])
def test_lightning_s_model_is_scored_on_inputs_as_it_was_trained_on_them(tmp_path, where):
    import lightning

    from swag_dist.integrations.lightning import SWAGCallback

    loader = DataLoader(TensorDataset(128 + 40 * X, Y), 16)

    def scaled(batch, here):
        return ((batch[0] - 128) / 40 if where == here else batch[0]), batch[1]

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader

        def on_before_batch_transfer(self, batch, _):
            return scaled(batch, "data")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 3)

        def forward(self, x):
            return None if where == "no forward" else self.net(x)

        def on_after_batch_transfer(self, batch, _):
            x, y = scaled(batch, "module")
            return x, y.roll(1) if self.trainer.training and self.current_epoch >= 8 else y

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(scaled(batch, "step")[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    swag = SWAGCallback(tmp_path, validation=loader, num_samples=2)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=8, callbacks=[swag], logger=False, enable_checkpointing=False
    )
    if where in ("module", "data"):
        trainer.fit(
            Model(),
            datamodule=Data() if where == "data" else None,
            train_dataloaders=loader if where == "module" else None,
        )
        assert swag.results["validation"]["last_iterate"]["accuracy"] > 0.9
    else:
        with pytest.raises(
            SwagError, match="Move that scaling" if where == "step" else "should return a tensor"
        ):
            trainer.fit(Model(), loader)
        assert trainer.global_step <= 1


def test_zero_3_is_refused_before_the_first_step():
    from swag_dist.integrations.transformers import SWAGCallback

    model, state = nn.Linear(4, 3), SimpleNamespace(stateful_callbacks={}, max_steps=100)
    model.weight.ds_id = 0  # as DeepSpeed marks it
    with pytest.raises(SwagError, match="ZeRO-3"):
        SWAGCallback(offload=True).on_train_begin(
            None, state, None, model=model, train_dataloader=None
        )
