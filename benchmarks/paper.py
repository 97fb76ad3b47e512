"""The paper's CIFAR table, with our figures beside its own. It needs a GPU, and days of it.

    python -m benchmarks.paper --cifar10 FOLDER --cifar100 FOLDER [--seeds 3] [key=value ...]
    python -m benchmarks.paper --cifar100 FOLDER --rehearse     # a few steps on a few images

A folder has `train/` and `test/`, each with a folder of images for each class. As in the paper, all
50,000 training images are trained on, so nothing is calibrated. The same command resumes.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

METHODS = ("sgd", "swa", "swag_diag", "swag")
# Test NLL of these methods, from experiments/train/README.md of wjmaddox/swa_gaussian.
PUBLISHED = {
    "cifar10": {
        "vgg16": (0.33, 0.26, 0.22, 0.20),
        "preresnet164": (0.18, 0.15, 0.13, 0.12),
        "wideresnet28x10": (0.13, 0.11, 0.11, 0.11),
    },
    "cifar100": {
        "vgg16": (1.73, 1.28, 1.02, 0.95),
        "preresnet164": (0.95, 0.74, 0.68, 0.71),
        "wideresnet28x10": (0.80, 0.67, 0.62, 0.60),
    },
}
REHEARSAL = (
    "train.epochs=1",
    "train.batch_size=4",
    "train.lr=1e-3",
    "swag.lr=1e-3",
    "swag.start_epoch=0",
    "swag.every=0.5",
    "swag.max_rank=2",
    "evaluate.num_samples=1",
)


def swag_dist(*arguments: object) -> None:
    words = [sys.executable, "-m", "swag_dist", *map(str, arguments)]
    if subprocess.run(words, stdout=sys.stderr).returncode:
        raise SystemExit(1)  # it has said why


def few_images(images: Path, out: Path) -> Path:
    """Of each of the first four classes, two to train on and one to test."""
    for split, count in (("train", 2), ("test", 1)):
        for folder in sorted((images / split).iterdir())[:4]:
            (target := out / split / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, target)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in PUBLISHED:
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER")
    parser.add_argument("--storage", type=Path, default=Path("runs/paper"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    options = parser.parse_args()
    folders = {name: getattr(options, name) for name in PUBLISHED if getattr(options, name)}
    if not folders or not all((folder / "train").is_dir() for folder in folders.values()):
        parser.error("--cifar10, --cifar100 or both must name a folder with train/ and test/.")
    storage = options.storage / "rehearsal" if options.rehearse else options.storage
    settings = [f"run.storage={storage}", "data.validation=null", "tracking.enabled=false"]
    settings += [*(REHEARSAL if options.rehearse else ["scaling.device=cuda"]), *options.overrides]

    lines = [f"| Data | Network | {' | '.join(METHODS)} |", "|---" * (2 + len(METHODS)) + "|"]
    for name, images in folders.items():
        if not (packed := storage / f"{name}-packed").exists():
            images = few_images(images, storage / f"{name}-images") if options.rehearse else images
            swag_dist("pack", images, "--validation-size", 0, "--out", packed)
        for network, published in PUBLISHED[name].items():
            tests = []
            for seed in range(options.seeds):
                run = f"{name}-{network}-seed{seed}"
                overrides = [f"data.source={packed}", f"run.name={run}", f"run.seed={seed}"]
                swag_dist("train", f"{name}-{network}", *overrides, *settings, "--no-ray")
                tests.append(json.loads((storage / run / "results.json").read_text())["test"])
            ours = [fmean(test[method]["nll"] for test in tests) for method in METHODS]
            cells = [f"{a:.2f} ({b:.2f})" for a, b in zip(ours, published, strict=True)]
            lines.append(f"| {name} | {network} | {' | '.join(cells)} |")
    note = " A rehearsal's figures mean nothing." if options.rehearse else ""
    print(f"Test NLL, with the paper's in brackets.{note}\n", *lines, sep="\n")


if __name__ == "__main__":
    main()
