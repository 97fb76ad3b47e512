"""Time and memory at ten times d, K and the data (Linux). It needs no Ray.

python -m benchmarks.growth
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import command, filled, medians, network, on_ranks, private_bytes, report
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location


def library(_: Path, weights: int, rank: int, out: Path) -> None:
    model = network(weights)
    before = private_bytes()
    swag = filled(model, rank)
    figures = {"state": private_bytes() - before} | medians({"collect": swag.collect}, 9)
    figures |= medians({"draw": partial(swag.posterior().sample_into, model, 0)}, 5)
    write_json(Location.of(out), figures)


def data(folder: Path, examples: int) -> dict[str, tuple[float, int]]:
    """Images of 784 bytes, which stream: both sizes are above the memory allowed."""
    generator = np.random.default_rng(0)
    x = generator.integers(256, size=(examples, 28, 28), dtype=np.uint8)
    np.savez(raw := folder / f"{examples}.npz", x=x, y=x[:, 0, 0] % 10)
    packed, sizes = folder / f"packed{examples}", ["--validation-size", 2000, "--test-size", 2000]
    train = [
        f"data.source={packed}",
        "data.validation=null",
        "data.memory_mb=100",
        "model.args.hidden=[16]",
    ]
    train += [
        "train.epochs=2",
        "swag.start_epoch=0",
        "train.batch_size=512",
        "evaluate.num_samples=5",
    ]
    train += [
        f"run.storage={folder}",
        f"run.name=run{examples}",
        "tracking.enabled=false",
        "--no-ray",
    ]
    return {
        "pack": command("pack", raw, "--out", packed, *sizes),
        "train": command("train", "fashion-mlp", *train),
        "predict": command(
            "predict",
            folder / f"run{examples}",
            raw,
            "--out",
            folder / "p.parquet",
            "--method",
            "swa",
        ),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = (
            Path(name),
            {"base": (5_000_000, 20), "d": (50_000_000, 20), "K": (5_000_000, 200)},
        )
        for key, (weights, rank) in sizes.items():
            on_ranks(1, library, weights, rank, folder / key)
        base, *larger = (read_json(Location.of(folder / key)) for key in sizes)
        for key, figures in zip("dK", larger, strict=True):
            ratios = ", ".join(f"{what} {figures[what] / base[what]:.1f}×" for what in base)
            report(f"Ten times {key}, from d = 5M and K = 20", "", ratios)
        small, large = data(folder, 150_000), data(folder, 1_500_000)
        for what, (seconds, memory) in small.items():
            detail = f"time {large[what][0] / seconds:.1f}×; {memory / 1e6:.0f} to {large[what][1] / 1e6:.0f} MB"
            report(
                f"Ten times the data, from 150,000 images: {what}",
                f"{large[what][1] / memory:.2f}× memory",
                detail,
            )


if __name__ == "__main__":
    main()
