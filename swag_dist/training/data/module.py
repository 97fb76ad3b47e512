"""`DataModule`: what the trainer, the hooks and the methods ask of a run's data.

The driver opens one with `open_data` in `training/sources.py`, checks the job against it, and sends it to each worker.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.batchnorm import average_batchnorm
from swag_dist.core.store.location import Location
from swag_dist.keys import tag
from swag_dist.training.accumulation import Accumulation
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Batch, copy_batch
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.spec import Spec

CPU = torch.device("cpu")


class Split(Protocol):
    """Examples in a fixed order, of which any range can be read again."""

    @property
    def examples(self) -> int:
        """How many it has."""

    @property
    def metadata(self) -> Mapping[str, NDArray[Any]]:
        """Each example's `groups`, `weights` and `folds`, where it has any."""

    @property
    def identity(self) -> Sequence[Any]:
        """A value that is equal for the same examples in the same order."""

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield the examples [start, stop), on the device and as the model takes them."""

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        """A reader of the examples that the mask (n,) marks."""


class DataModule(ABC):
    """A run's data. `ShardDataModule` reads WebDataset shards, and `DatasetModule` a user's torch Datasets.

    The splits are `train`, and where there are any examples `validation`, `test` and `ood`.

    Attributes:
        spec: what an example and its target are.
        device: where its batches are put.
        warnings: what looks wrong with the data.
        remarks: what was decided for the user, such as how it was split.
        loaded: what it has read so far. Modules with the same examples and preparation may share it.
        accumulation: how the trainer will cut its batches, so that it can prepare those parts.
        autocast_dtype: the precision of training and of BatchNorm's refresh. Predictions are in float32.
        shards: the stored examples, if they are shards. The report's examples, a table's histograms and a
            backbone are read from those, and are left out without them.
        folds: the number of chains that each leave out a fold, or 0.
    """

    shards: Dataset | None = None
    folds: int = 0
    warnings: Sequence[str] = ()
    remarks: Sequence[str] = ()

    def __init__(self, config: Config, spec: Spec, device: torch.device = CPU) -> None:
        self.config, self.spec, self.device = config, spec, device
        self.loaded: dict[str, Any] = {}
        self.accumulation = Accumulation(config.train)
        self.autocast_dtype = torch.bfloat16 if config.train.precision == "bf16" else None

    @property
    @abstractmethod
    def sizes(self) -> Mapping[str, int]:
        """The number of examples in each split."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A tag that changes when the training examples do. A run resumes only with the same one."""

    @abstractmethod
    def epoch(
        self, seed: int, batch_size: int, replica: int, replicas: int, first_step: int, /
    ) -> Iterator[Batch]:
        """Yield one replica's training batches of an epoch, as `EpochBatches` describes.

        They must depend on these arguments alone, so that a resumed run ends as an unbroken one does.
        """

    @abstractmethod
    def ordered(self, split: str, noise_std: float = 0.0) -> Split:
        """Return a split in a fixed order, without augmentation, and with this much noise on its inputs."""

    @property
    @abstractmethod
    def batchnorm_batches(self) -> list[Batch]:
        """The fixed training examples that BatchNorm is refreshed from, in shuffled, training-sized batches."""

    @abstractmethod
    def with_config(self, config: Config) -> Self:
        """Return the same examples for a training with other settings, with nothing loaded yet."""

    def on(self, device: torch.device) -> Self:
        """Return the same examples, with their batches on this device."""
        moved = self.with_config(self.config)
        moved.device = device
        return moved

    @property
    def content_tag(self) -> str:
        """A tag that changes when the training, validation or test examples do."""
        held_out = sorted(self.sizes.keys() & {"validation", "test"})
        return tag(self.fingerprint, [self.ordered(name).identity for name in held_out])

    @property
    def held_bytes(self) -> int:
        """The most memory that a worker's loaded examples take."""
        return 0

    def check_same_everywhere(self, world: Axis) -> None:  # noqa: B027
        """Raise if the workers have other examples than the driver had. Call on every rank.

        Shards needn't, as each is checked against the index when it is read.
        """

    def needed_files(self) -> list[Location]:
        """One file from each place that every worker must be able to read."""
        return []

    @property
    def epoch_examples(self) -> int:
        """The examples of an epoch, which are the same for all chains."""
        return self.sizes["train"]

    def of_chain(self, chain: int) -> "DataModule":
        """Return what a chain trains and validates on. Only with folds does that differ between chains."""
        return self

    def refresh_batchnorm(
        self, model: nn.Module, forward: Callable[[nn.Module, Batch], object]
    ) -> None:
        """Recompute a model's BatchNorm statistics on training examples. A model without BatchNorm reads no data."""
        average_batchnorm(
            model, self._refresh_batches(), forward, self.autocast_dtype, are_shuffled=True
        )

    def _refresh_batches(self) -> Iterator[Batch]:
        for batch in self.batchnorm_batches:  # copies, as a model may change its input in place
            yield copy_batch(batch)
