"""The hooks that measure a training, for its user to debug it by: its steps, its speed, and a profiler's trace."""

import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from swag_dist.core.store.location import Location
from swag_dist.training.reporter import Reporter
from swag_dist.training.trainer import Hook, Trainer

_UNPROFILED_STEPS = 10  # in which caches fill, and cuDNN chooses its kernels


class LogSteps(Hook):
    """Reports the loss, its terms, the gradient norm and the learning rate of every so many steps.

    They stay on the device until the trainer has waited for it anyway. Only then is the host's clock right too, so
    the throughput is that since the wait before. Each figure is the mean over the ranks, and the throughput their sum.
    """

    def __init__(self, reporter: Reporter, every: int) -> None:
        self._reporter, self._every = reporter, every
        self._pending: list[tuple[dict[str, float], dict[str, Tensor]]] = []
        self._since: tuple[float, int] | None = None  # the time, and the epoch's examples by then

    def before_update(self, trainer: Trainer) -> None:
        if (trainer.step + 1) % self._every == 0:
            terms = {f"loss_{name}": term for name, term in trainer.parallel.terms.items()}
            self._pending.append(
                (
                    {"step": trainer.step + 1, "time": time.time(), "lr": trainer.lr},
                    {"loss": trainer.step_loss, **terms, "gradient_norm": trainer.gradient_norm()},
                )
            )

    def after_epoch(self, trainer: Trainer) -> None:
        self._since = None

    def after_waiting(self, trainer: Trainer) -> None:
        if not self._pending:
            return
        timing, now = trainer.timing, time.perf_counter()
        began, examples = self._since or (timing.started, 0)
        speed = (timing.examples - examples) / (now - began)
        figures = [
            {name: float(value) for name, value in held.items()} for _, held in self._pending
        ]
        speeds, ranks = zip(*trainer.mesh.world.all_gather_object((speed, figures)), strict=True)
        rows = []
        for (row, _), *each in zip(self._pending, *ranks, strict=True):
            names = dict.fromkeys(name for of_rank in each for name in of_rank)
            means = {
                name: sum(of_rank.get(name, 0) for of_rank in each) / len(each) for name in names
            }
            rows.append(row | means | {"examples_per_second": sum(speeds)})
        self._reporter.logged(rows)
        self._pending, self._since = [], (now, timing.examples)


class ReportSpeed(Hook):
    """Reports each epoch's speed. It must come first, so that other hooks' time doesn't count."""

    def __init__(self, reporter: Reporter, device: torch.device) -> None:
        self._reporter, self._device = reporter, device

    def after_epoch(self, trainer: Trainer) -> None:
        timing, memory = trainer.timing, 0
        seconds = time.perf_counter() - timing.started
        if self._device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
        ranks = trainer.mesh.world.all_gather_object(
            (timing.examples, timing.data_seconds / seconds, memory)
        )
        examples, waits, memories = zip(*ranks, strict=True)
        speed = {
            "epoch": trainer.history[-1]["epoch"],
            "examples_per_second": sum(examples) / seconds,
            "data_wait_share": max(waits),
        }
        self._reporter.measured(speed | ({"gpu_memory_gb": max(memories) / 1e9} if memory else {}))


class Profile(Hook):
    """Writes a `torch.profiler` trace of a few steps, with the waits for their data, to this rank's `file`."""

    def __init__(self, file: Location, steps: int, device: torch.device) -> None:
        self._file, self._steps, self._first = file, steps, 0
        self._activities = [torch.profiler.ProfilerActivity.CPU]
        if device.type == "cuda":
            self._activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profiler: torch.profiler.profile | None = None

    def before_training(self, trainer: Trainer) -> None:
        self._first = max(
            trainer.step + 1, min(trainer.step + _UNPROFILED_STEPS, trainer.steps - self._steps)
        )

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step == self._first:
            self._profiler = torch.profiler.profile(
                activities=self._activities,
                schedule=lambda step: torch.profiler.ProfilerAction.RECORD,  # which marks each step
                record_shapes=True,
            )
            self._profiler.start()
        elif trainer.step == self._first + self._steps:
            self.after_training(trainer)
        elif self._profiler:
            self._profiler.step()

    def after_training(self, trainer: Trainer) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(trace := str(Path(folder, self._file.name)))
            Location(trace).copy_to(self._file)
