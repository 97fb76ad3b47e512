import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from swag_dist import Posterior, SwagError
from swag_dist.core.store import checkpoint, location
from swag_dist.core.store.checkpoint import read_last
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.inference.hooks import early_stopping
from swag_dist.training.config.stored import folder_of
from swag_dist.training.optimizers import SGLD
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import POLL_STEPS
from tests.support.dense import close, flatten
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, image_arrays, pack_arrays, small, trainer


class Killed(BaseException):
    pass


class Script(Reporter):
    """Ends the run at a step, as a kill would."""

    def __init__(self, end=None):
        self.end, self.warnings = end, []

    def progress(self, stage, done, total):
        if done == self.end:
            raise Killed

    def warn(self, message):
        self.warnings.append(message)


@contextmanager
def background_writes_finished():
    """A real kill would end the threads that write checkpoints. Here they must finish instead."""
    pools = []

    def new_pool(workers):
        pools.append(ThreadPoolExecutor(workers))
        return pools[-1]

    with mock.patch("swag_dist.training.checkpoints.ThreadPoolExecutor", new_pool):
        yield
    for pool in pools:
        pool.shutdown()


def train(config, *ends):
    for end in ends:
        with background_writes_finished(), pytest.raises(Killed):
            trainer(config, Script(end)).run()
    (whole := trainer(config)).run()
    return torch.cat([p.detach().reshape(-1) for p in whole.model.parameters()]), whole.history


def same_posterior(a, b):
    a, b = (Posterior.load(folder / "run/posterior") for folder in (a, b))
    return all(
        torch.equal(getattr(a, name), getattr(b, name))
        for name in ("mean", "variance", "deviations")
    )


NOISY = CNN | {"model.dropout": 0.2, "data.augment.flip": True, "checkpoint.every_steps": 5}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {"train.optimizer": "muon", "train.lr": 0.01}),
        (1, {"train.optimizer": "adamw", "train.lr": 0.01, "data.memory_mb": 0.01}),
        (1, {"train.optimizer": "sgld", "checkpoint.background": True, "train.precision": "bf16"}),
        (2, {"swag.parameters": ["head"], "swag.validate_mean": True}),
        (3, {"train.accumulate": 2, "train.clip_norm": 0.5}),
        (4, {"swag.chains": 2}),
        (2, {"swag.chains": 2, "swag.mode": "independent"}),
    ],
)
@pytest.mark.long
def test_a_run_killed_before_at_and_after_the_start_of_collection_ends_as_an_unbroken_one(
    images, tmp_path, ranks, changes
):
    unbroken = on_ranks(ranks, train, small(images, tmp_path / "a", NOISY | changes))
    broken = on_ranks(
        ranks, train, small(images, tmp_path / "b", NOISY | changes), 8, 24, 25, 31, 43
    )
    assert same_posterior(tmp_path / "a", tmp_path / "b")
    assert torch.equal(unbroken[-1][0], broken[-1][0])
    for a, b in zip(unbroken[0][1], broken[0][1], strict=True):
        assert a == pytest.approx(b)


@pytest.mark.parametrize(("ranks", "accumulate"), [(2, 1), (3, 1), (1, 3), (2, 2)])
def test_the_global_batch_does_not_depend_on_workers_or_accumulation(
    images, tmp_path, ranks, accumulate
):
    alone, history = train(small(images, tmp_path / "a"))
    shared, other = on_ranks(
        ranks, train, small(images, tmp_path / "b", {"train.accumulate": accumulate})
    )[0]
    close(shared, alone, 1e-4)
    assert other[-1] == pytest.approx(history[-1], abs=1e-4)


def test_after_the_fork_replicas_agree_bit_for_bit_and_chains_differ(images, tmp_path):
    config = small(images, tmp_path, {"swag.chains": 2, "model.dropout": 0.1})
    a, b, c, d = (weights for weights, _ in on_ranks(4, train, config))
    assert torch.equal(a, b) and torch.equal(c, d) and not torch.equal(a, c)
    assert Snapshot.open(location.Location.of(tmp_path / "run/posterior")).counts == [4, 4]


def until(config, end):
    with pytest.raises(Killed):
        (stopped := trainer(config, Script(end))).run()
    return flatten(stopped.model)


@pytest.mark.parametrize("mode", ["forked", "independent"])
def test_only_forked_chains_share_the_burn_in(images, tmp_path, mode):
    a, b = on_ranks(2, until, small(images, tmp_path, {"swag.chains": 2, "swag.mode": mode}), 24)
    assert torch.equal(a, b) == (mode == "forked")


def test_the_replicas_may_change_on_resume(images, tmp_path):
    on_ranks(2, train, small(images, tmp_path / "a", {"swag.chains": 2}))
    config = small(images, tmp_path / "b", {"swag.chains": 2})
    on_ranks(4, until, config, 40)
    on_ranks(2, train, config)
    a, b = (Posterior.load(tmp_path / name / "run/posterior") for name in "ab")
    assert a.count == b.count == 8
    close(a.deviations, b.deviations, 1e-4)


def test_storage_stays_bounded_and_a_column_is_written_once(images, tmp_path, monkeypatch):
    written, real = [], location.write_atomically
    monkeypatch.setattr(
        location, "write_atomically", lambda path, *a: (written.append(path), real(path, *a))[1]
    )
    train(small(images, tmp_path, {"train.epochs": 12, "swag.every": 1}))
    assert sum("-column-" in path for path in written) == 10
    assert len(list(tmp_path.glob("run/checkpoints/*"))) == 2 * 2
    assert len(list(tmp_path.glob("run/posterior/shards/*"))) == 3 + 1 + 2 * 3


@pytest.mark.parametrize(
    "victim",
    ["checkpoints/step-*36.json", "checkpoints/state-*36-*", "posterior/shards/*mean-000002*"],
)
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(images, tmp_path, victim):
    train(small(images, tmp_path / "a"))
    until(config := small(images, tmp_path / "b"), 40)
    (file,) = (tmp_path / "b/run").glob(victim)
    file.write_bytes(file.read_bytes()[:-20])
    trainer(config, script := Script()).run()
    assert file.name in script.warnings[0] and "step 24" in script.warnings[0]
    assert same_posterior(tmp_path / "a", tmp_path / "b")


def test_a_fault_at_each_write_of_a_checkpoint_leaves_a_state_that_loads_and_resumes(
    images, tmp_path, monkeypatch
):
    train(small(images, tmp_path / "a"))
    until(small(images, tmp_path / "start"), 40)
    real = location.write_atomically
    for failing in range(
        11
    ):  # two to republish, six files, the checkpoint, the manifest, the history
        config, writes = (
            small(images, shutil.copytree(tmp_path / "start", tmp_path / f"b{failing}")),
            iter(range(99)),
        )

        def write(path, produce, durable, writes=writes, failing=failing):
            if next(writes) == failing:
                raise OSError(28, "No space left on device")
            return real(path, produce, durable)

        with monkeypatch.context() as patch, pytest.raises(SwagError, match="No space left"):
            patch.setattr(location, "write_atomically", write)
            trainer(config).run()
        assert Posterior.load(tmp_path / f"b{failing}/run/posterior").count in (2, 4)
        train(config)
        assert same_posterior(tmp_path / "a", tmp_path / f"b{failing}")


def test_divergence_and_changed_data_are_named(images, tmp_path):
    with pytest.raises(SwagError, match=r"diverged.*train\.lr"):
        train(small(images, tmp_path / "a", {"train.lr": 1e9}))
    until(small(images, tmp_path), 15)
    with pytest.raises(SwagError, match="data has changed"):
        train(small(pack_arrays(tmp_path / "other", {"train": image_arrays(500, 5)}), tmp_path))


def test_weights_outside_swag_stay_as_the_burn_in_left_them(images, tmp_path):
    config = small(images, tmp_path, {"swag.parameters": ["head"]})
    at_fork = until(config, 24)
    end, _ = train(config)
    assert torch.equal(end[:-27], at_fork[:-27]) and not torch.equal(end[-27:], at_fork[-27:])
    assert Posterior.load(tmp_path / "run/posterior").size == 27


def test_sgld_samples_a_known_gaussian_posterior():
    examples, decay, data_mean = 50, 1.0, 3.0  # the posterior is N(1.5, 1 / 100)
    theta = nn.Parameter(torch.zeros(20_000))
    optimizer = SGLD([theta], 0.01, decay, 1.0, examples)
    optimizer.noise.manual_seed(0)
    for _ in range(400):
        theta.grad = theta.detach() - data_mean
        optimizer.step()
    assert theta.mean().item() == pytest.approx(1.5, abs=0.005)
    assert theta.var().item() == pytest.approx(0.01, rel=0.04)


def test_training_goes_on_while_a_checkpoint_is_committed_and_leaves_no_file_behind(
    images, tmp_path, monkeypatch
):
    train(small(images, tmp_path / "a"))
    released, publish = threading.Event(), checkpoint.publish

    def held_up(run, last):
        assert last["step"] != 12 or released.wait(60)
        publish(run, last)

    class Releasing(Reporter):
        def progress(self, stage, done, total):
            if done == 30:  # the commit of step 12 began at step 24
                released.set()

    monkeypatch.setattr(checkpoint, "publish", held_up)
    monkeypatch.setattr(checkpoint, "delete_unnamed", lambda *_: None)
    trainer(small(images, tmp_path / "b", {"checkpoint.background": True}), Releasing()).run()
    assert same_posterior(tmp_path / "a", tmp_path / "b")
    assert len(list(tmp_path.glob("a/**/*.*"))) == len(list(tmp_path.glob("b/**/*.*")))


@pytest.mark.parametrize("changes", [{}, {"train.stop_early": True, "train.schedule": "constant"}])
def test_a_halt_writes_a_checkpoint_inside_the_epoch_and_resumes_to_the_same_bits(
    images, tmp_path, changes
):
    class Halting(Reporter):
        def asks_to_stop(self):
            return True

    changes = changes | {"train.batch_size": 4, "train.epochs": 3, "swag.start_epoch": 1}
    halted = trainer(config := small(images, tmp_path / "a", changes), Halting())
    assert not halted.run() and halted.step == POLL_STEPS and not halted.history
    assert read_last(folder_of(config).checkpoints)["step"] == POLL_STEPS
    resumed, unbroken = trainer(config), trainer(small(images, tmp_path / "b", changes))
    assert resumed.run() and unbroken.run() and resumed.history == unbroken.history
    assert torch.equal(flatten(resumed.model), flatten(unbroken.model))


def test_early_stopping_trains_on_while_the_held_out_loss_falls_fast(images, tmp_path, monkeypatch):
    changes = {"train.stop_early": True, "train.schedule": "constant", "train.epochs": 2}
    changes |= {"swag.start_epoch": 1}
    steps = {}
    for name, least_fall in (("falling", -math.inf), ("level", math.inf)):
        monkeypatch.setattr(early_stopping, "_STILL_FALLING", least_fall)
        (training := trainer(small(images, tmp_path / name, changes))).run()
        steps[name] = training.step
    assert steps["level"] < steps["falling"] <= 4 * steps["level"]


def trained_with_and_without_our_shortcuts(images, storage):
    ours = trainer(small(images, storage / "ours", CNN))
    ours.run()
    with (
        mock.patch("swag_dist.training.data_parallel._SWAPPED_BYTES", 0),
        mock.patch("swag_dist.training.data_parallel._BATCHNORM", ()),
    ):
        plain = trainer(small(images, storage / "plain", CNN))
        plain.run()
    return [(training.model.state_dict(), training.history) for training in (ours, plain)]


def test_two_replicas_end_on_the_bits_of_plain_ddp(images, tmp_path):
    for ours, plain in on_ranks(2, trained_with_and_without_our_shortcuts, images, tmp_path):
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
