"""What the benchmarks share: a model of a given size, timing, memory and ranks."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from swag_dist import SWAG


def network(weights: int, layer: int = 250_000) -> nn.Module:
    """A stack of layers with `layer` weights each. ResNet-50's largest have 2.4 million."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(500, layer // 500, bias=False) for _ in range(weights // layer))
    )


def nudge(model: nn.Module, step: int) -> None:
    """Move the weights cheaply, and alike on every rank."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.01 if step % 3 else 0.98)


def filled(model: nn.Module, rank: int, **options: Any) -> SWAG:
    swag = SWAG(model, rank, **options)
    for step in range(rank + 1):
        nudge(model, step)
        swag.collect()
    return swag


def medians(cases: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Seconds for each case. They take turns, so that all meet the same conditions."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(repeats):
        for name, case in cases.items():
            started = time.perf_counter()
            case()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def spread(values: Sequence[float], digits: int, factor: float = 1) -> str:
    """Write the values' mean and standard deviation, times a factor."""
    mean, deviation = (
        factor * statistics.fmean(values),
        factor * statistics.stdev(map(float, values)),
    )
    return f"{mean:.{digits}f} ± {deviation:.{digits}f}"


def report(what: str, figure: str, detail: str = "") -> None:
    print(f"{what:58}{figure:>12}   {detail}", flush=True)


def _status_bytes(pid: int | str, field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def private_bytes() -> int:
    """Resident memory that no file backs (Linux)."""
    return _status_bytes("self", "RssAnon")


def command(*arguments: object, memory: str = "RssAnon") -> tuple[float, int]:
    """Run `swag-dist`. Return its seconds, and its peak of private memory.

    With `memory="VmHWM"` the peak is that of all resident memory, libraries included.
    """
    started, peak = time.perf_counter(), 0
    words = [sys.executable, "-m", "swag_dist", *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _status_bytes(process.pid, memory))
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"This failed: {words}")
    return time.perf_counter() - started, peak


@contextmanager
def peak_memory(device: str = "cpu", seconds: float = 0.001) -> Iterator[list[int]]:
    """Give a list that ends up holding the most private (or GPU) memory used meanwhile."""
    peak, over = [0], threading.Event()

    def sample() -> None:
        while not over.wait(seconds):
            peak[0] = max(peak[0], private_bytes())

    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    (thread := threading.Thread(target=sample)).start()
    try:
        yield peak
    finally:
        over.set()
        thread.join()
        peak[0] = (
            max(peak[0], private_bytes()) if device == "cpu" else torch.cuda.max_memory_allocated()
        )


def _rank(rank: int, size: int, folder: str, function: Callable[..., None], args: tuple) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    function(Path(folder), *args)
    dist.destroy_process_group()


def on_ranks(size: int, function: Callable[..., None], *args: object) -> None:
    """Run `function(folder, *args)` in new processes that share a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (size, folder, function, args), size)
