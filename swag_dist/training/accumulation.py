"""`Accumulation`: into how many passes a replica's part of the batch is cut, also with `train.accumulate=auto`.

With `auto`, each rank first tries a batch alone, and halves its passes until they fit. A later step can still run out
of memory, as when a batch is longer. The other ranks are then inside a collective, so the smaller size is stored, and
all start again from the last checkpoint.
"""

import gc
import math
from collections.abc import Callable
from typing import NoReturn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import SmallerPassesError, UsageError, is_out_of_memory
from swag_dist.training.config.sections.train import TrainConfig


class Accumulation:
    """Decides the number of passes, which is the same on all ranks.

    Args:
        settings: the global batch size, and `accumulate`.
        file: where `auto` keeps the most examples that fit in a pass. That holds for any number of replicas.
        warn: tells the user of a new split.
    """

    def __init__(
        self,
        settings: TrainConfig,
        file: Location | None = None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._batch_size, self._file, self._warn = settings.batch_size, file, warn
        self._fixed = None if settings.accumulate == "auto" else settings.accumulate
        self.is_automatic = self._fixed is None
        self._most_examples: int = self._batch_size
        if self.is_automatic and file:
            self._most_examples = read_if_present(file, {}).get("examples", self._batch_size)

    def passes(self, replicas: int) -> int:
        """The passes of each of so many replicas."""
        return self._fixed or math.ceil(
            math.ceil(self._batch_size / replicas) / self._most_examples
        )

    def fit(self, try_step: Callable[[], object], replicas: int, world: Axis) -> None:
        """Halve the passes' size until `try_step`, which has no collective, fits on all ranks. Call on every rank."""
        before = self._most_examples

        def largest_here() -> int:
            while not _fits(try_step):
                self._halve(replicas)
                gc.collect()  # the failed pass's activations may be kept alive in cycles
            return self._most_examples

        self._most_examples = min(world.each(largest_here))
        if self._most_examples < before:
            world.first(self._store)
            self._warn(f"A whole batch doesn't fit in memory. {self._in_words(replicas)}")

    def start_again(self, replicas: int) -> NoReturn:
        """Store half the size after a step has run out of memory, and raise the error that restarts the job."""
        self._halve(replicas)
        self._store()
        raise SmallerPassesError(f"A step ran out of memory. {self._in_words(replicas)}")

    def _halve(self, replicas: int) -> None:
        examples = math.ceil(self._batch_size / replicas / self.passes(replicas))
        if examples == 1:
            raise UsageError(
                "Not even one example at a time fits in memory. Try train.activation_checkpointing=true, "
                "train.precision=bf16, swag.offload=true or scaling.sharding=fsdp."
            )
        self._most_examples = math.ceil(examples / 2)

    def _store(self) -> None:
        if self._file:
            write_json(self._file, {"examples": self._most_examples})

    def _in_words(self, replicas: int) -> str:
        return (
            f"Each worker now makes {self.passes(replicas)} passes of up to {self._most_examples} examples, "
            "which are also BatchNorm's batches."
        )


def _fits(try_step: Callable[[], object]) -> bool:
    try:
        try_step()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True
