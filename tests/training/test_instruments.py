import gzip
import json

import pytest
import torch

from swag_dist.core.store.journal import Journal, JournalReader
from swag_dist.core.store.location import Location
from swag_dist.errors import DivergedError
from swag_dist.training.config.stored import folder_of
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import Hook
from tests.support.ranks import on_ranks
from tests.support.runs import small, trainer


class Rows(Reporter):
    def __init__(self):
        self.rows = []

    def logged(self, rows):
        self.rows += rows


def logged(config):
    training = trainer(config, reporter := Rows())
    training.run()
    return reporter.rows, training.history


def test_a_step_s_row_has_the_global_batch_s_loss_and_the_gradient_norm_before_clipping(
    images, tmp_path
):
    settings, norms = {"tracking.log_every": 1}, []

    class Norms(Hook):
        def before_update(self, trainer):
            norms.append(
                float(
                    torch.cat([p.grad.flatten() for p in trainer.model.parameters()])
                    .double()
                    .norm()
                )
            )

    alone = trainer(small(images, tmp_path / "a", settings))
    alone.hooks = [Norms(), *alone.hooks]
    alone.run()
    for name, sharding in (("b", "none"), ("c", "fsdp")):
        config = small(images, tmp_path / name, settings | {"scaling.sharding": sharding})
        rows, history = on_ranks(2, logged, config)[0]
        assert [row["step"] for row in rows] == list(range(1, 49))
        assert sum(row["loss"] for row in rows[:12]) / 12 == pytest.approx(history[0]["train_loss"])
        assert rows[11]["lr"] == history[0]["lr"] and rows[0]["examples_per_second"] > 0
        assert [row["gradient_norm"] for row in rows] == pytest.approx(norms, rel=1e-3)
    clipped, _ = logged(small(images, tmp_path / "d", settings | {"train.clip_norm": 0.01}))
    assert clipped[0]["gradient_norm"] == pytest.approx(norms[0])


def test_the_steps_before_a_divergence_are_logged(images, tmp_path):
    training = trainer(
        small(images, tmp_path, {"tracking.log_every": 1, "train.lr": 1e12}), reporter := Rows()
    )
    with pytest.raises(DivergedError):
        training.run()
    assert [row["step"] for row in reporter.rows] == list(range(1, training.step + 1))


def test_a_trace_holds_the_steps_that_were_asked_for(images, tmp_path):
    trainer(config := small(images, tmp_path, {"tracking.profile_steps": 3})).run()
    trace = json.loads(gzip.decompress((folder_of(config).traces / "rank-0.json.gz").read_bytes()))
    names = [event.get("name", "") for event in trace["traceEvents"]]
    assert (
        sum(name.startswith("ProfilerStep") for name in names)
        == names.count("aten::_fused_sgd_")
        == 3
    )


def test_a_journal_s_reader_gets_every_row_and_reads_no_finished_page_again(tmp_path):
    journal, reader, seen = Journal(Location.of(tmp_path)), JournalReader(Location.of(tmp_path)), []
    for start in range(0, 900, 90):
        journal.add([{"step": step, "loss": float("nan")} for step in range(start, start + 90)])
        seen.append([row["step"] for row in reader.recent_rows()])
    assert {step for steps in seen for step in steps} == set(range(900)) and min(seen[-1]) > 500
