"""Collecting, drawing and storing, beside the peer `swa-gaussian` and beside plain torch.

    python -m benchmarks.library [--device cuda] [--layer 2500000]

It needs no Ray. Without the peer, its ratios are left out. The peer is slower on large layers.
"""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import filled, medians, network, report
from swag_dist import SWAG, Posterior

RANK, DRAWS = 20, 30


def make_peer(model: nn.Module, device: str) -> nn.Module:
    from swag.posteriors import SWAG as Peer

    return Peer(partial(deepcopy, model), no_cov_mat=False, max_num_models=RANK).to(device)


def peer_state(peer: nn.Module, kind: str) -> list[torch.Tensor]:
    return [getattr(module, f"{name}_{kind}") for module, name, _ in peer.params]


def check_agreement(device: str) -> None:
    model = network(500_000).to(device)
    ours, peer = SWAG(model, RANK), make_peer(model, device)
    for _ in range(RANK + 5):
        for weight in model.parameters():  # far apart, or the peer's E[θ²] − E[θ]² loses digits
            nn.init.normal_(weight, 0.02, 0.01)
        ours.collect()
        peer.collect_model(model)
    posterior = ours.posterior()
    mean, square = (
        torch.cat([t.view(-1) for t in peer_state(peer, k)]) for k in ("mean", "sq_mean")
    )
    torch.testing.assert_close(posterior.mean, mean, rtol=1e-5, atol=1e-8)
    torch.testing.assert_close(posterior.variance, square - mean**2, rtol=1e-4, atol=0)
    columns = torch.cat(peer_state(peer, "cov_mat_sqrt"), 1)
    torch.testing.assert_close(posterior.deviations, columns, rtol=1e-3, atol=1e-7)
    report("The peer computes the same mean, variance and columns", "yes")


def compare(
    what: str,
    ours: Callable[[], object],
    peer: Callable[[], object] | None,
    repeats: int,
    per: int = 1,
) -> None:
    seconds = medians({"ours": ours} | ({"peer": peer} if peer else {}), repeats)
    our_seconds = seconds["ours"] / per
    if peer:
        report(
            what,
            f"{seconds['peer'] / our_seconds:.1f}× peer",
            f"{our_seconds:.3f} s against {seconds['peer']:.3f} s",
        )
    else:
        report(what, f"{our_seconds:.4f} s")


def storage(swag: SWAG, model: nn.Module, repeats: int) -> None:
    """torch.save gets the same state, and its draw is the plainest that torch can make."""
    moments = swag.aggregator.moments
    state = {"mean": moments.mean, "m2": moments.m2, "columns": moments.ring}

    def torch_draw(file: Path) -> None:
        stored = torch.load(file, weights_only=True)
        draw = torch.randn_like(stored["mean"]).mul_(stored["m2"].sqrt()).add_(stored["mean"])
        draw.addmv_(stored["columns"].T, torch.randn(RANK, device=draw.device))
        nn.utils.vector_to_parameters(draw, model.parameters())

    saves, loads = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as name:
            ours, theirs = Path(name, "ours"), Path(name, "torch.pt")
            saves.append(
                medians(
                    {"ours": partial(swag.save, ours), "torch": partial(torch.save, state, theirs)},
                    1,
                )
            )
            draw = {"ours": lambda ours=ours: Posterior.load(ours).sample_into(model, 0)}
            loads.append(medians(draw | {"torch": partial(torch_draw, theirs)}, 1))
    for what, runs in (
        ("Save, against torch.save", saves),
        ("Open and draw once, against torch.load", loads),
    ):
        our_median, plain = (
            statistics.median(run[name] for run in runs) for name in ("ours", "torch")
        )
        report(what, f"{our_median / plain:.2f}× time", f"{our_median:.2f} s against {plain:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", type=int, default=25_000_000)
    parser.add_argument("--layer", type=int, default=250_000, help="weights in each layer")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    device, repeats = options.device, options.repeats
    torch.set_num_threads(1)
    model, peer = network(options.weights, options.layer).to(device), None
    swag = filled(model, RANK)
    if importlib.util.find_spec("swag"):
        check_agreement(device)
        peer = make_peer(model, device)
        for _ in range(RANK):
            peer.collect_model(model)

    compare("Collect, 1 thread", swag.collect, peer and partial(peer.collect_model, model), repeats)
    weights = [parameter.detach() for parameter in model.parameters()]
    copies = [weight.clone() for weight in weights]
    seconds = medians(
        {"collect": swag.collect, "copy": lambda: torch._foreach_copy_(copies, weights)}, 15
    )
    report("Collect, in plain copies of the weights", f"{seconds['collect'] / seconds['copy']:.1f}")
    if device != "cpu":
        compare(
            "Collect, with the columns in pinned host memory",
            filled(model, RANK, offload=True).collect,
            None,
            repeats,
        )

    posterior, peer_draw = swag.posterior(), peer and partial(peer.sample, 0.5, cov=True)
    compare(
        "One draw into the model, 1 thread",
        partial(posterior.sample_into, model, 0),
        peer_draw,
        repeats,
    )
    many = partial(posterior.sample_many, range(DRAWS))
    compare(f"{DRAWS} draws in new memory, per draw, 1 thread", many, peer_draw, repeats, DRAWS)
    many = partial(many, out=many())
    for threads in (1, 2):
        torch.set_num_threads(threads)
        what = f"{DRAWS} draws in place, per draw, {threads} thread(s)"
        compare(what, many, peer_draw, repeats, DRAWS)
    del peer, peer_draw, many
    storage(swag, model, repeats)


if __name__ == "__main__":
    main()
