"""`SampledData`: a job's data with short epochs and short splits, on which to rehearse it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.module import DataModule, Split


@dataclass(frozen=True)
class _FirstExamples:
    """The first `examples` of a split. It is a `Split` itself."""

    whole: Split
    examples: int

    @property
    def metadata(self) -> Mapping[str, NDArray[Any]]:
        return {name: values[: self.examples] for name, values in self.whole.metadata.items()}

    @property
    def identity(self) -> Sequence[Any]:
        return [self.whole.identity, self.examples]

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        return self.whole.batches(start, min(stop, self.examples))

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return self.whole.only(
            torch.cat([chosen, chosen.new_zeros(self.whole.examples - self.examples)])
        )


class SampledData(DataModule):
    """Reads the `whole` data as the job would, but ends each epoch after `steps` and each split after `most` examples.

    Its `sizes` are still the whole data's.
    """

    def __init__(
        self, whole: DataModule, config: Config, steps: int, most: float = math.inf
    ) -> None:
        super().__init__(config, whole.spec, whole.device)
        self._whole, self._steps, self._most = whole, steps, most
        self.shards, self.folds = whole.shards, whole.folds

    @property
    def sizes(self) -> Mapping[str, int]:
        return self._whole.sizes

    @property
    def fingerprint(self) -> str:
        return self._whole.fingerprint

    @property
    def epoch_examples(self) -> int:
        return min(self._whole.epoch_examples, self._steps * self.config.train.batch_size)

    def epoch(
        self, seed: int, batch_size: int, replica: int, replicas: int, first_step: int, /
    ) -> Iterator[Batch]:
        self._whole.accumulation = self.accumulation
        return self._whole.epoch(seed, batch_size, replica, replicas, first_step)

    def ordered(self, split: str, noise_std: float = 0.0) -> Split:
        whole = self._whole.ordered(split, noise_std)
        return _FirstExamples(whole, int(min(whole.examples, self._most)))

    @property
    def batchnorm_batches(self) -> list[Batch]:
        return self._whole.batchnorm_batches

    def refresh_batchnorm(
        self, model: nn.Module, forward: Callable[[nn.Module, Batch], object]
    ) -> None:
        self._whole.refresh_batchnorm(model, forward)

    def with_config(self, config: Config) -> Self:
        return type(self)(self._whole.with_config(config), config, self._steps, self._most)

    def on(self, device: torch.device) -> Self:
        return type(self)(self._whole.on(device), self.config, self._steps, self._most)

    def of_chain(self, chain: int) -> DataModule:
        if not self.folds:
            return self
        return type(self)(self._whole.of_chain(chain), self.config, self._steps, self._most)
