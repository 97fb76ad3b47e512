"""Work on photos, against a plain loop on torchvision's loader with the same model and cores.

    python -m benchmarks.photos [job] [features] [--photos FOLDER]

`job` times `swag-dist train --no-ray` from its start to its end, evaluation and report included, with random resized
crops and a tiny network. The plain script only trains, and validates after each epoch. `features` times a frozen
backbone over 12-megapixel photos. Each side is a new process, and they take turns. Without a FOLDER of JPEG files, the
photos are scikit-learn's two, cut at random and given a sensor's noise.
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.measure import report

PHOTOS, HELD_OUT, EPOCHS, LARGE_PHOTOS = 2048, 128, 8, 240
JOB = f"""
data: {{source: packed, image_size: 224, augment: {{resized_crop: true, flip: true}}}}
model: tiny:build
train: {{epochs: {EPOCHS}, batch_size: 32, lr: 0.01}}
swag: {{every: 0.25}}
tracking: {{enabled: false}}
"""
TINY = """
from torch import nn

def build(num_outputs=2):
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.AvgPool2d(7), nn.Flatten(), nn.Linear(64, num_outputs))
"""
PLAIN_JOB = f"""
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms as t
from tiny import build

def loader(steps, rows, **options):
    steps = t.Compose([*steps, t.ToTensor(), t.Normalize([0.5] * 3, [0.25] * 3)])
    return DataLoader(Subset(datasets.ImageFolder("photos", steps), rows), 32, num_workers=2, **options)

rows, model = torch.randperm({PHOTOS}).tolist(), build()
training = loader([t.RandomResizedCrop(224), t.RandomHorizontalFlip()], rows[2 * {HELD_OUT} :], shuffle=True)
validation = loader([t.Resize(224), t.CenterCrop(224)], rows[: {HELD_OUT}])
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
for epoch in range({EPOCHS}):
    for x, y in training:
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        print(sum(int((model(x).argmax(1) == y).sum()) for x, y in validation))
"""
FEATURES = """
from swag_dist.training.config.load import validate
from swag_dist.training.sources import open_data

open_data(validate({"data": {"source": "packed"}, "model": {"backbone": "auto"}, "run": {"storage": "runs"}}))
"""
PLAIN_FEATURES = """
import torch, transformers
from torchvision import datasets, transforms as t

steps = t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), t.Normalize([0.5] * 3, [0.25] * 3)])
model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
loader = torch.utils.data.DataLoader(datasets.ImageFolder("photos", steps), 16, num_workers=2)
with torch.no_grad():
    torch.save(torch.cat([model(pixel_values=x).pooler_output for x, _ in loader]), "features.pt")
"""


def write_photos(source: Path | None, folder: Path, count: int, size: tuple[int, int]) -> None:
    files = sorted(source.glob("*.[jJ][pP]*[gG]")) if source else []
    scenes, generator = (
        list(map(Image.fromarray, load_sample_images().images)),
        np.random.default_rng(0),
    )
    noise = generator.integers(0, 12, (size[1], size[0], 3), np.uint8)
    for index in range(count):
        scene = Image.open(files[index % len(files)]).convert("RGB") if files else scenes[index % 2]
        box = (np.array([0, 0, 0.8, 0.8]) + 0.2 * generator.random(4)) * np.tile(scene.size, 2)
        pixels = np.asarray(scene.resize(size, Image.Resampling.BILINEAR, tuple(box)))
        (file := folder / f"{index % 2}/{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.minimum(pixels, 243) + noise).save(file, quality=92)


def python(work: Path, *arguments: str) -> tuple[float, float]:
    """Return the seconds that it takes, and the kernel's share of its CPU time."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=work, check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    user, kernel = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
    return seconds, kernel / (user + kernel)


def compare(
    what: str, work: Path, ours: Sequence[str], plain: str, reset: Callable[[], object], turns: int
) -> None:
    times = []
    for _ in range(turns):
        reset()
        times.append((*python(work, *ours), *python(work, "-c", plain)))
    ratios = ", ".join(f"{row[2] / row[0]:.2f}" for row in times)
    seconds, kernel, plain_seconds, plain_kernel = map(statistics.median, zip(*times, strict=True))
    detail = f"{seconds:.0f} s against {plain_seconds:.0f} s; the kernel has {kernel:.0%} and {plain_kernel:.0%}"
    report(what, f"{plain_seconds / seconds:.2f}×", f"{detail}; each turn: {ratios}")


def pack(work: Path, held_out: int) -> None:
    sizes = ["--test-size", str(held_out), "--validation-size", str(held_out)]
    python(work, "-m", "swag_dist", "pack", "photos", "--random-split", *sizes, "--out", "packed")


def job(work: Path, source: Path | None, turns: int) -> None:
    write_photos(source, work / "photos", PHOTOS, (500, 375))
    pack(work, HELD_OUT)
    (work / "job.yaml").write_text(JOB)
    (work / "tiny.py").write_text(TINY)

    def reset() -> None:
        shutil.rmtree(work / "runs", ignore_errors=True)

    ours = ["-m", "swag_dist", "train", "job.yaml", "--no-ray"]
    compare("A whole job on photos, against a plain loop", work, ours, PLAIN_JOB, reset, turns)


def features(work: Path, source: Path | None, turns: int) -> None:
    write_photos(source, work / "photos", LARGE_PHOTOS, (4000, 3000))
    pack(work, 16)
    python(work, "-c", FEATURES)  # which downloads the backbone

    def reset() -> None:
        for folder in work.glob("runs/**/features-*"):
            shutil.rmtree(folder)

    ours = ["-c", FEATURES]
    compare(
        "Features of 12-megapixel photos, against a plain loop",
        work,
        ours,
        PLAIN_FEATURES,
        reset,
        turns,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["job", "features"])
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            {"job": job, "features": features}[part](Path(work), options.photos, options.turns)


if __name__ == "__main__":
    main()
