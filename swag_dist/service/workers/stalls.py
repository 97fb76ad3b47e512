"""Tells a job that is stuck from one that is only slow.

A thread on each rank writes a heartbeat to the run's folder, which says what the rank is doing:

    step      its part of a training step, or under FSDP2 of a forward pass that is scored
    waiting   for other ranks, in a collective or in DDP's backward pass
    busy      anything else, such as reading data, compiling or saving

A job has stalled if a heartbeat stops, or if no rank progresses although none is busy. Only the
watcher's own clock is used, as those of the machines may differ.
"""

import inspect
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Literal

from pydantic import BaseModel

from swag_dist.core.store.documents import write_json
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import SwagError, listing
from swag_dist.gc_pause import gc_paused
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.service.workers.failures import is_in_collective, passes_through
from swag_dist.training.trainer import Trainer
from swag_dist.user_code import own_place

_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_BEATS = 8  # in `stall_seconds`
_LONGEST_INTERVAL = 30.0
_BUSY_PATIENCE = 3  # times `stall_seconds`, after which the user hears what is taking so long


class Heartbeat(BaseModel):
    """One rank's sign of life."""

    attempt: str
    beat: int
    progress: int  # rises with each step, and each forward pass that is scored
    state: Literal["step", "waiting", "busy", "done"]
    place: str  # in the code
    process: str
    group: str | None  # Ray's placement group, through which the driver can end all workers


def interval(stall_seconds: float | None) -> float:
    """The seconds between heartbeats, for this limit on a stall."""
    return min(_LONGEST_INTERVAL, stall_seconds / _BEATS) if stall_seconds else _LONGEST_INTERVAL


def this_process() -> str:
    """Name this process and its host, for a log."""
    return f"process {os.getpid()} on {socket.gethostname()}"


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` from a thread, now and at this interval. Storage may fail meanwhile."""
    over = threading.Event()

    def repeat() -> None:
        while not over.is_set():
            with suppress(SwagError):
                action()
            over.wait(seconds)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _stacks(watched: int) -> dict[int, list[tuple[FrameType, int]]]:
    """Return each thread's frames with their line numbers, from the outside in."""
    with gc_paused():
        tops = sys._current_frames()
        if threading.get_ident() != watched:
            # This frame would hold itself, and with it the others' tensors and loaders, until a garbage collection.
            del tops[threading.get_ident()]
        return {thread: list(traceback.walk_stack(top))[::-1] for thread, top in tops.items()}


def _state_of(
    frames: Sequence[FrameType],
    everywhere: Sequence[FrameType],
    steps: Sequence[Callable[..., object]],
) -> Literal["step", "waiting", "busy"]:
    """Tell what a rank is doing, from its own `frames` and from those of all threads.

    A GPU's backward pass is compiled in another thread, and a single worker's chains are threads.
    """
    if any(frame.f_globals.get("__name__") in _COMPILERS for frame in everywhere):
        return "busy"
    if is_in_collective(frames):
        return "waiting"
    return "step" if any(passes_through(everywhere, step) for step in steps) else "busy"


class Heart:
    """Writes the heartbeats of the thread that creates it."""

    def __init__(
        self,
        run: RunFolder,
        rank: int,
        attempt: str,
        group: str | None,
        progress: Callable[[], int],
        *,
        sharded: bool = False,
    ) -> None:
        # Other ranks wait for a sharded model's every pass. A lone one may take as long as it likes.
        self._steps = [Trainer.train_step, *[inspect.unwrap(Scorer.statistics)] * sharded]
        self._file, self._attempt, self._group = run.heartbeat(rank), attempt, group
        self._progress, self._thread, self._beats = progress, threading.get_ident(), 0

    def beat(self, *, done: bool = False) -> None:
        stacks = _stacks(self._thread)
        frames = [frame for frame, _ in stacks[self._thread]]
        everywhere = [frame for stack in stacks.values() for frame, _ in stack]
        places = [(frame.f_code.co_filename, line) for frame, line in stacks[self._thread]]
        self._beats += 1
        heartbeat = Heartbeat(
            attempt=self._attempt,
            beat=self._beats,
            progress=self._progress() + Scorer.passes,
            state="done" if done else _state_of(frames, everywhere, self._steps),
            place=own_place(places) or f"{Path(places[-1][0]).name}, line {places[-1][1]}",
            process=this_process(),
            group=self._group,
        )
        write_json(self._file, heartbeat.model_dump(), durable=False)


class StallWatch:
    """Reads the heartbeats of one attempt. Call `look` every `interval(stall_seconds)`."""

    def __init__(
        self,
        run: RunFolder,
        attempt: str,
        ranks: int,
        stall_seconds: float | None,
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._run, self._attempt, self._limit, self._say = run, attempt, stall_seconds, say
        self._clock, self._looked = clock, clock()
        self.heartbeats: dict[int, Heartbeat] = {}
        self._silence = dict.fromkeys(range(ranks), 0.0)
        self._no_progress = self._stuck = 0.0

    def look(self) -> str | None:
        """Say why the job has stalled, if it has."""
        # Time in which this process was itself suspended, or couldn't read, doesn't count.
        now = self._clock()
        elapsed, self._looked = min(now - self._looked, 2 * interval(self._limit)), now
        before, after = self.heartbeats, self.heartbeats | self._read()
        self.heartbeats = after
        if not after or not self._limit:
            return None
        for rank in self._silence:
            is_done = rank in after and after[rank].state == "done"
            changed = is_done or before.get(rank) != after.get(rank)
            self._silence[rank] = 0 if changed else self._silence[rank] + elapsed
        if silent := [rank for rank, seconds in self._silence.items() if seconds >= self._limit]:
            return f"{self._named(silent)} gave no sign of life for {self._limit:g} s."

        working = {
            rank: heartbeat for rank, heartbeat in after.items() if heartbeat.state != "done"
        }
        busy = [rank for rank, heartbeat in working.items() if heartbeat.state == "busy"]
        moved = _progress(before) != _progress(after) or not working
        waited, self._no_progress = self._no_progress, 0 if moved else self._no_progress + elapsed
        self._stuck = 0 if moved or busy else self._stuck + elapsed
        if busy and waited < _BUSY_PATIENCE * self._limit <= self._no_progress:
            place = working[busy[0]].place
            self._say(
                f"{self._named(busy[:1])} is alive and still at work, at {place}. Waiting for it."
            )
        # The others wait for a silent rank, so give that a moment longer to be found and named.
        if self._stuck < self._limit or max(self._silence.values()) > self._limit / 2:
            return None
        if stepping := [rank for rank, heartbeat in working.items() if heartbeat.state == "step"]:
            return (
                f"{self._named(stepping)} made no progress for {self._limit:g} s, in a training "
                f"step or a forward pass at {working[stepping[0]].place}."
            )
        return f"{self._named(list(working))} waited in a collective for {self._limit:g} s."

    def _read(self) -> dict[int, Heartbeat]:
        found = {rank: read_if_present(self._run.heartbeat(rank), {}) for rank in self._silence}
        return {
            rank: Heartbeat.model_validate(stored)
            for rank, stored in found.items()
            if stored.get("attempt") == self._attempt
        }

    def _named(self, ranks: list[int]) -> str:
        if len(ranks) > 1:
            return f"Ranks {listing(ranks)}"
        heartbeat = self.heartbeats.get(ranks[0])
        return f"Rank {ranks[0]}" + (f" ({heartbeat.process})" if heartbeat else "")


def _progress(heartbeats: Mapping[int, Heartbeat]) -> dict[int, int]:
    return {rank: heartbeat.progress for rank, heartbeat in heartbeats.items()}
