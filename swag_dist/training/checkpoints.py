"""Writes and restores checkpoints on all ranks at once."""

import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypedDict, cast

import torch
from torch import Tensor

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.distributed.saving import (
    FrozenWriter,
    Part,
    SnapshotWriter,
    split_frozen,
    without_repeats,
)
from swag_dist.core.posterior.shards import Place, Stored, is_sharded, place_of
from swag_dist.core.store import checkpoint as stored
from swag_dist.core.store import snapshot
from swag_dist.core.store.checkpoint import Checkpoint, TrainingState
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.tensors import (
    TensorsRecord,
    join_records,
    local_part,
    map_file,
    write_tensors,
)
from swag_dist.errors import FormatError
from swag_dist.training.config.sections.checkpoint import CheckpointConfig
from swag_dist.training.reporter import Reporter


class _Written(TypedDict):
    """What one rank adds to a checkpoint."""

    shard: int
    state: TensorsRecord | None
    frozen: TensorsRecord | None
    part: Part | None


class Checkpointer:
    """Writes and restores checkpoints.

    A checkpoint exists once its JSON file does, which is written after all that it names.

    Call every method on every rank. With an `aggregator`, checkpoints hold its posterior too.
    """

    def __init__(
        self,
        run: RunFolder,
        mesh: Mesh,
        device: torch.device,
        aggregator: ShardedMomentAggregator | None,
        settings: CheckpointConfig,
        reporter: Reporter,
    ) -> None:
        self.run, self.aggregator, self._reporter = run, aggregator, reporter
        self._world, self._chain, self._keep = mesh.world, mesh.chain, settings.keep
        self._writer = SnapshotWriter(aggregator, run.posterior) if aggregator else None
        self._frozen = (
            self._writer.frozen if self._writer else FrozenWriter(run.posterior, mesh.chain)
        )
        slow = not run.root.is_local or device.type == "cuda"
        self._background = slow if settings.background is None else settings.background
        self._thread = ThreadPoolExecutor(1)
        self._pending: tuple[TrainingState, Future[_Written]] | None = None
        self._committer = ThreadPoolExecutor(1)
        self._committing: tuple[Checkpoint, Future[bool]] | None = None
        self._kept: list[Checkpoint] = []  # newest first
        self.stop_requested = False

    @property
    def last(self) -> Checkpoint:
        return self._kept[0]

    def save(self, progress: TrainingState, state: Mapping[str, Tensor] | None) -> None:
        """Begin a checkpoint.

        `state` holds the model's and the optimizer's tensors. It is None on a rank whose tensors another writes.
        """
        self._start_commit()
        stage = None
        collections = self.aggregator.check_replicas() if self.aggregator else []
        if self._writer and sum(collections):
            stage = self._writer.stage(durable=True, copy=self._background)
        changing, frozen = split_frozen(state or {})
        place = next(
            (place_of(tensor) for tensor in changing.values() if is_sharded(tensor)), Place()
        )
        base = (
            {}
            if stage
            else {name.removeprefix("model/"): tensor for name, tensor in frozen.items()}
        )
        write_frozen = self._frozen.stage(base, place)  # a snapshot writes its own
        part = local_part(changing, place)
        if self._background:
            part = {name: tensor.detach().to("cpu", copy=True) for name, tensor in part.items()}
        path = f"state-{progress['step']:09d}-chain{self._chain}-{uuid.uuid4().hex[:8]}.arrow"

        def write() -> _Written:
            record = None if state is None else write_tensors(self.run.checkpoints, path, part)
            return {
                "shard": place.shard,
                "state": cast(TensorsRecord | None, record),
                "frozen": write_frozen(),
                "part": stage() if stage else None,
            }

        self._pending = progress, self._thread.submit(write)
        if not self._background:
            self.finish()

    def advance(self) -> None:
        """Take a background checkpoint one stage further, if that means no waiting."""
        stages = [stage[1] for stage in (self._committing, self._pending) if stage]
        if stages and all(self._world.all_gather_object(all(stage.done() for stage in stages))):
            self._confirm()
            self._start_commit()

    def is_halted(self) -> bool:
        return self._world.first(self._reporter.asks_to_stop)

    def finish(self) -> None:
        """Wait until the last `save` is committed."""
        self._start_commit()
        self._confirm()

    def _confirm(self) -> None:
        if self._committing:
            (checkpoint, committing), self._committing = self._committing, None
            self.stop_requested = self._world.first(committing.result)
            self._reporter.committed(self.run, checkpoint)

    def _start_commit(self) -> None:
        """Wait for the files of the last `save`, and have the first rank commit it in a thread."""
        if self._pending is None:
            return
        self._confirm()
        (progress, writing), self._pending = self._pending, None
        written = self._world.each(writing.result)
        parts = [rank["part"] for rank in written if rank["part"]]
        checkpoint = cast(
            Checkpoint,
            {
                **progress,
                "states": join_records((w["shard"], w["state"]) for w in written if w["state"]),
                "base": without_repeats(
                    join_records((w["shard"], w["frozen"]) for w in written if w["frozen"])
                ),
                "snapshot": self._writer.assemble(parts) if self._writer and parts else None,
            },
        )
        self._adopt_base(checkpoint)
        checkpoint = stored.with_best(checkpoint, self.last if self._kept else None)
        before, self._kept = self._kept, [checkpoint, *self._kept][: self._keep]
        self._committing = checkpoint, self._committer.submit(self._commit, self._kept, before)

    def _adopt_base(self, checkpoint: Checkpoint) -> None:
        if base := checkpoint.get("base"):
            self._frozen.adopt(base[self._chain % len(base)])

    def _commit(self, kept: Sequence[Checkpoint], before: Sequence[Checkpoint]) -> bool:
        """Return whether training should stop. The next checkpoint's files may be on their way."""
        if self._world.rank:
            return False
        self._reporter.check_ownership()
        stored.FORMAT.write(self.run.checkpoints / stored.file_name(kept[0]["step"]), kept[0])
        stored.publish(self.run, kept[0])
        stored.delete_dropped(self.run, before, kept)
        return self.run.stop.exists() or self.run.pause.exists()

    def restore(self, burn_in: int = 0) -> dict[str, dict[str, Stored]] | None:
        """Load the newest checkpoint that is whole; return this chain's model and optimiser.

        A posterior from within the `burn_in`'s steps is left out: the run has been made longer.
        """
        folder, chain = self.run.checkpoints, self._chain
        names = self._world.first(lambda: [file.name for file in stored.newest_first(folder)])
        problems: list[str] = []
        for index, name in enumerate(names):
            try:
                self._world.each(partial(self._verify, name))
            except FormatError as error:
                problems.append(str(error))
                continue
            self._kept = [stored.read_checkpoint(folder / name)]
            for older in names[index + 1 : index + self._keep]:
                with suppress(FormatError):
                    self._kept.append(stored.read_checkpoint(folder / older))
            if self._writer and (manifest := self.last["snapshot"]) and self.last["step"] > burn_in:
                self._writer.restore(snapshot.Snapshot(self.run.posterior, manifest))
            self._adopt_base(self.last)
            state = stored.read_state(folder, self.last, chain)
            if problems:
                self._reporter.warn(
                    f"{problems[0]} Falling back to the checkpoint of step {self.last['step']}."
                )
            return state
        if problems:
            raise FormatError(
                f"No checkpoint of {self.run.root} is whole. {problems[0]} Restore that file, "
                "or start again under another run.name."
            )
        return None

    def tidy(self) -> None:
        """Redo what follows a commit, and delete what a killed job has left. Nobody may be writing."""

        def work() -> None:
            stored.publish(self.run, self.last)
            stored.delete_unnamed(self.run, self._kept)

        self._world.first(work)

    def _verify(self, name: str) -> None:
        checkpoint = stored.read_checkpoint(self.run.checkpoints / name)
        chain, world = self._chain, self._world
        stored.read_state(self.run.checkpoints, checkpoint, chain)
        # That opens only the first shard's files. The ranks share the checking of the others.
        later = [
            (self.run.checkpoints, record)
            for record in (*checkpoint["states"], *checkpoint.get("frozen", ()))
        ]
        later += [(self.run.posterior, record) for record in checkpoint.get("base", ())]
        for record in checkpoint["snapshot"]["chains"] if checkpoint["snapshot"] else ():
            later += [
                (self.run.posterior, stored)
                for stored in (record["rest"], record.get("frozen"))
                if stored
            ]
        files = [(folder, file) for folder, records in later for file in records.get("more", ())]
        for folder, file in files[world.rank :: world.size]:
            map_file(folder, file)
        if self.aggregator and checkpoint["snapshot"]:
            shards = snapshot.Snapshot(self.run.posterior, checkpoint["snapshot"])
            shards.chain(chain, self.aggregator.ownership.ranges)
            shards.rest(chain)
