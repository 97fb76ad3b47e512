import gc
import sys
import threading
import traceback
import weakref

import pytest
import torch

from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.service.workers.stalls import Heart, StallWatch
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.classification import Classification

LIMIT, INTERVAL = 80, 10


def outcome(folder, *ranks, looks=40, jump_at=None):
    """Each rank is (state, the last look at which it beats, the last at which it progresses)."""
    run, said, now = RunFolder(Location.of(folder)), [], [0]
    watch = StallWatch(run, "now", len(ranks), LIMIT, said.append, lambda: now[0])
    for look in range(looks):
        now[0] += 10_000 if look == jump_at else INTERVAL
        for rank, (state, beats, moves) in enumerate(ranks):
            heartbeat = {"attempt": "now" if beats >= 0 else "before", "beat": min(look, beats)}
            heartbeat |= {"progress": min(look, moves), "state": state, "place": "my.py, line 3"}
            write_json(
                run.heartbeat(rank),
                heartbeat | {"process": f"p{rank}", "group": None},
                durable=False,
            )
        if stall := watch.look():
            return look, stall
    return None, said


@pytest.mark.parametrize(
    ("ranks", "look", "message"),
    [
        ([("waiting", 99, 2), ("step", 2, 2)], 10, "Rank 1 (p1) gave no sign of life for 80 s."),
        ([("waiting", 99, 2), ("waiting", 4, 2)], 12, "Rank 1 (p1) gave no sign of life"),
        ([("busy", 2, 2)], 10, "Rank 0 (p0) gave no sign of life"),
        ([("waiting", 99, 0), ("busy", -1, 0)], 7, "Rank 1 gave no sign of life"),
        ([("waiting", 99, 2), ("step", 99, 2)], 10, "Rank 1 (p1) made no progress for 80 s, in a"),
        ([("waiting", 99, 2)] * 2, 10, "Ranks 0, 1 waited in a collective"),
    ],
)
def test_a_stall_is_found_in_time_and_its_rank_is_named(tmp_path, ranks, look, message):
    found, stall = outcome(tmp_path, *ranks)
    assert found == look and stall.startswith(message)


def test_slow_work_is_no_stall_but_is_mentioned_once(tmp_path):
    assert outcome(tmp_path, ("waiting", 99, 2), ("busy", 99, 2)) == (
        None,
        ["Rank 1 (p1) is alive and still at work, at my.py, line 3. Waiting for it."],
    )


def test_a_finished_rank_and_a_suspended_watcher_are_no_stall(tmp_path):
    assert outcome(tmp_path, ("step", 99, 99), ("done", 2, 2)) == (None, [])
    assert outcome(tmp_path, ("step", 2, 2), looks=6, jump_at=4) == (None, [])


def test_a_sharded_forward_pass_of_evaluation_is_a_step_and_each_counts_as_progress(tmp_path):
    run, found = RunFolder(Location.of(tmp_path)), []
    heart = Heart(run, 0, "now", None, lambda: 0, sharded=True)

    def look(*_):
        heart.beat()
        found.append(read_json(run.heartbeat(0)))

    model, scorer = (
        torch.nn.Linear(2, 2),
        Scorer(Classification(Arrays(inputs={}, classes=["a", "b"]))),
    )
    model.register_forward_hook(look)
    for _ in range(2):
        scorer.predict(model, {"x": torch.ones(1, 2)})
    look()
    assert [heartbeat["state"] for heartbeat in found] == ["step", "step", "busy"]
    assert found[1]["progress"] == found[0]["progress"] + 1


def test_a_heartbeat_looks_at_the_threads_with_the_garbage_collector_off(tmp_path, monkeypatch):
    """Or Python 3.11 deadlocks or crashes now and then."""
    frames, walk, states = sys._current_frames, traceback.walk_stack, []

    def walk_and_note(top):
        for step in walk(top):
            states.append(gc.isenabled())
            yield step

    monkeypatch.setattr(sys, "_current_frames", lambda: states.append(gc.isenabled()) or frames())
    monkeypatch.setattr(traceback, "walk_stack", walk_and_note)
    Heart(RunFolder(Location.of(tmp_path)), 0, "now", None, lambda: 0).beat()
    assert len(states) > 1 and not any(states) and gc.isenabled()


def test_a_heartbeat_keeps_nothing_of_the_worker_s_alive(tmp_path):
    heart = Heart(RunFolder(Location.of(tmp_path)), 0, "now", None, lambda: 0)

    def step():
        activations = torch.ones(1)
        (beating := threading.Thread(target=heart.beat)).start()
        beating.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()
