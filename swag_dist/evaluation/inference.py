"""A rank's data and task, and what it does with one model: refresh BatchNorm, and predict."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn

from swag_dist.config.schema import Config
from swag_dist.data.index import Dataset, rebatch
from swag_dist.data.loader import Loader
from swag_dist.data.preprocess import Batch, Preprocessor
from swag_dist.distributed.mesh import Axis
from swag_dist.keys import derive_seed
from swag_dist.posterior import noise
from swag_dist.posterior.batchnorm import batchnorm_statistics, refresh_batchnorm
from swag_dist.posterior.state import check_fit, load_tensors
from swag_dist.tasks.choose import build_task

SHIFT = "shift_"  # a split named shift_0.5 is the test split with noise of that size


def seed_dropout(seed: int, device: torch.device) -> None:
    """Seed the one global generator that the device uses. `torch.manual_seed` is far slower."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


class Workbench:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        device: torch.device,
        loaders: dict[str, Loader] | None = None,
    ) -> None:
        self.config, self.dataset, self.device = config, dataset, device
        self.task = build_task(config.task, dataset.spec)
        self._precision = torch.bfloat16 if config.train.precision == "bf16" else None
        self._loaders = {} if loaders is None else loaders
        self._targets: dict[str, Tensor] = {}

    def loader(self, split: str) -> Loader:
        if split not in self._loaders:
            data = self.config.data
            augmentation = data.augment if split == "train" else None
            preprocess = Preprocessor(
                self.dataset.spec, self.device, augmentation, data.loader_threads
            )
            self._loaders[split] = Loader(
                self.dataset.splits[split], preprocess, data.memory_mb * 2**20
            )
        return self._loaders[split]

    def autocast(self) -> AbstractContextManager[object]:
        """The precision of training and of the BatchNorm refresh. Predictions are in float32."""
        if self._precision is None:
            return nullcontext()
        return torch.autocast(self.device.type, self._precision)

    def batches(self, split: str) -> Iterator[Batch]:
        size = self.config.evaluate.batch_size
        if not split.startswith(SHIFT):
            yield from self.loader(split).in_order(size)
            return
        at, key = 0, derive_seed(self.config.evaluate.seed, "shift")
        for batch in self.loader("test").in_order(size):
            x = batch["x"]
            added = noise.normal(key, at, at := at + x.numel()).view(x.shape).to(x)
            yield batch | {"x": x + float(split.removeprefix(SHIFT)) * added}

    def targets(self, split: str) -> Tensor:
        split = "test" if split.startswith(SHIFT) else split
        if split not in self._targets:
            self._targets[split] = torch.from_numpy(self.loader(split).targets())
        return self._targets[split]

    @cached_property
    def subset(self) -> list[Batch]:
        """The fixed training examples behind every BatchNorm refresh, in training-sized batches."""
        loader, settings = self.loader("train"), self.config.evaluate
        examples = loader.subset(settings.batchnorm_examples, settings.seed)
        total, most = len(examples["y"]), max(4, min(self.config.train.batch_size, 256))
        size = math.ceil(total / math.ceil(total / most))
        batches = [loader.preprocess(part) for part in rebatch([examples], size)]
        return [batch for batch in batches if len(batch["y"]) > 1] or batches

    def refresh(self, model: nn.Module) -> None:
        if batchnorm_statistics(model):
            refresh_batchnorm(
                model, self.subset, forward=self.task.forward, autocast=self._precision
            )

    @staticmethod
    def load(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
        check_fit(model, {name: tensor.shape for name, tensor in tensors.items()}, source)
        load_tensors(model, tensors)

    @torch.no_grad()
    def statistics(self, model: nn.Module, batches: Iterable[Batch]) -> Tensor:
        """The task's statistics of each example: (n, m), float64 on the CPU."""
        parts = [self.task.statistics(self.task.forward(model, batch)) for batch in batches]
        return torch.cat(parts).double().cpu() if parts else torch.empty(0, 0, dtype=torch.float64)

    def validate(self, model: nn.Module, team: Axis) -> dict[str, float]:
        """The metrics of the model that these ranks share. Call on each of them."""
        size = self.config.evaluate.batch_size
        own = self.statistics(
            model.eval(), self.loader("validation").in_order(size, team.rank, team.size)
        )
        sizes = team.gather(own.numel())
        whole = team.exchange(own.view(-1).repeat(team.size), [own.numel()] * team.size, sizes)
        targets = self.targets("validation")
        return self.task.metrics(whole.view(len(targets), -1), targets)
