"""Private memory, sampled every millisecond in fresh processes (Linux). It needs no Ray.

python -m benchmarks.memory [--device cuda]
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import filled, network, on_ranks, peak_memory, private_bytes, report
from swag_dist import Posterior

RANK = 20


def warm_up(folder: Path, device: str, chains: int = 1) -> None:
    """The libraries' own first-use memory isn't the state's."""
    swag = filled(network(250_000).to(device), 2, chains=chains)
    swag.save(folder / "warm")
    swag.aggregator.all_reduce()
    swag.posterior().sample_many([0, 1])


def beyond_state(folder: Path, weights: int, device: str) -> None:
    warm_up(folder, device)
    model, state = network(weights).to(device), (RANK + 2) * weights * 4
    before = private_bytes() if device == "cpu" else torch.cuda.memory_allocated()
    with peak_memory(device) as peak:
        swag = filled(model, RANK)
        swag.save(folder / "saved")
        swag.posterior().sample_into(model, 0)
        draws = swag.posterior().sample_many(range(10))
        swag.posterior().log_prob(draws[0])
    extra = peak[0] - before - state - draws.nbytes
    report("Peak beyond the model, the state and the draws", f"{extra / state:.1%}", "of the state")


def per_rank(folder: Path, weights: int, chains: int) -> None:
    warm_up(folder, "cpu", chains)
    model, replicas = network(weights), dist.get_world_size() // chains
    before = private_bytes()
    swag = filled(model, RANK, chains=chains)
    used = [private_bytes()]
    for action in (lambda: swag.save(folder / "saved"), swag.aggregator.all_reduce):
        with peak_memory() as peak:
            action()
        used += peak
    worst = torch.tensor(used).sub(before) / ((RANK + 2) * weights * 4 / replicas)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        what = f"State on a rank of {chains} × {replicas}, over (K + 2) · d · 4 / R"
        report(what, f"{worst[0]:.3f}", f"saving {worst[1]:.3f}, pooling {worst[2]:.3f}")


def store_large(_: Path, folder: str, weights: int) -> None:
    filled(network(weights), RANK).save(folder)


def draw_large(_: Path, folder: str, weights: int) -> None:
    with peak_memory() as peak:
        posterior = Posterior.load(folder)
        posterior.sample_into(network(weights), 0)
        posterior.sample(1)
    report(
        f"Drawing from {22 * weights * 4 / 1e9:.1f} GB on disk, the model included",
        f"{peak[0] / 1e9:.2f} GB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", type=int, default=25_000_000)
    options = parser.parse_args()
    on_ranks(1, beyond_state, options.weights, options.device)
    if options.device == "cpu":
        for ranks, chains in ((1, 1), (2, 1), (4, 1), (4, 2), (4, 4)):
            on_ranks(ranks, per_rank, options.weights, chains)
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(1, store_large, folder, 4 * options.weights)
            on_ranks(1, draw_large, folder, 4 * options.weights)


if __name__ == "__main__":
    main()
