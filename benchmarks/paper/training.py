"""A recipe's training in a plain loop, with all images on the device. It can be stopped at any time."""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from swag_dist import SWAG
from swag_dist.keys import derive_seed
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.models.paper import vgg16

_SAVE_SECONDS = 60


def normalised(images: Tensor, config: Config) -> Tensor:
    """Turn bytes (n, height, width, 3) into the network's inputs, in the channels-last format."""
    settings = config.data.normalize
    mean, std = torch.tensor([settings.mean, settings.std], device=images.device)
    return images.float().div_(255).sub_(mean).div_(std).permute(0, 3, 1, 2)


def augmented(images: Tensor, order: Tensor, margin: int) -> Tensor:
    """Return the images (n, size, size, 3) in this order, each shifted on black, and half of them mirrored."""
    count, device = len(order), images.device
    padded = functional.pad(images, (0, 0, *[margin] * 4))
    steps = torch.arange(images.shape[1], device=device)
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    across = torch.where(torch.rand(count, 1, device=device) < 0.5, steps, steps.flip(0))
    return padded[order[:, None, None], (top + steps)[:, :, None], (left + across)[:, None, :]]


class Training:
    """VGG-16 under a config's schedule, with SWAG if it `collects`. Its state is kept in one `file`."""

    def __init__(
        self, config: Config, images: Tensor, labels: Tensor, file: Path, *, collects: bool = False
    ):
        self.config, self.images, self.labels, self.file = config, images, labels, file
        self.schedule, self.epochs_done = Schedule.of(config, len(labels)), 0
        torch.manual_seed(config.run.seed)
        self.model: nn.Module = vgg16((3, 32, 32), int(labels.max()) + 1)
        self.model.to(images.device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            config.train.lr,
            config.train.momentum,
            weight_decay=config.train.weight_decay,
            fused=images.is_cuda,
        )
        self.swag = SWAG(self.model, config.swag.max_rank) if collects else None

    def load(self, file: Path) -> None:
        state = torch.load(file, "cpu")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epochs_done = state["epochs"]
        if self.swag and state["swag"]:
            self.swag.load_state_dict(state["swag"])

    def save(self) -> None:
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "epochs": self.epochs_done,
            "swag": self.swag.state_dict() if self.swag and self.swag.count else None,
        }
        torch.save(state, partial := self.file.with_suffix(".partial"))
        partial.replace(self.file)

    def train_epoch(self) -> float:
        """Return the last batch's loss, for which alone the host waits."""
        size, steps = self.config.train.batch_size, self.schedule.epoch_steps
        torch.manual_seed(derive_seed(self.config.run.seed, "epoch", self.epochs_done) % 2**32)
        order = torch.randperm(len(self.labels), device=self.labels.device)[: steps * size]
        inputs = normalised(
            augmented(self.images, order, self.config.data.augment.crop), self.config
        )
        batches = zip(inputs.split(size), self.labels[order].split(size), strict=True)
        for step, (x, y) in enumerate(batches, self.epochs_done * steps):
            self.optimizer.param_groups[0]["lr"] = self.schedule.learning_rate(step)
            self.optimizer.zero_grad()
            (loss := functional.cross_entropy(self.model(x), y)).backward()
            self.optimizer.step()
            if self.swag and self.schedule.collects(step + 1):
                self.swag.collect()
        self.epochs_done += 1
        return loss.item()

    def run(self, epochs: int, deadline: float, start: Path | None = None) -> bool:
        """Go on from its own file, or else from `start`. Return whether it has reached so many epochs in time."""
        if file := self.file if self.file.exists() else start:
            self.load(file)
        saved = time.monotonic()
        while self.epochs_done < epochs:
            loss, now = self.train_epoch(), time.monotonic()
            if self.epochs_done == epochs or now > min(deadline, saved + _SAVE_SECONDS):
                self.save()
                saved = time.monotonic()
                print(
                    f"{self.file.stem}: epoch {self.epochs_done} of {epochs}, loss {loss:.3f}",
                    file=sys.stderr,
                )
            if now > deadline:
                return False
        return True
