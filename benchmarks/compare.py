"""Every method on Fashion-MNIST, over seeds, as a Markdown table. Needs the extra `laplace`.

    python -m benchmarks.compare --storage runs

It runs configs/fashion-compare.yaml with Laplace and a second, independent chain, so `swag` is
one chain's and `multiswag` mixes two. Out of domain are scikit-learn's digits, enlarged to 28 × 28.
Finished seeds aren't run again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

METHODS = "[sgd, mc_dropout, swa_dropout, sgld, laplace, sgd_iterates, deep_ensemble]"


def pack_digits(folder: Path) -> None:
    digits = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    x = np.stack([np.pad(image.resize((20, 20), Image.Resampling.BICUBIC), 4) for image in images])
    folder.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file := folder.with_suffix(".npz"), x=x, y=digits.target)
    sizes = ["--validation-size", "0", "--test-size", "0"]
    subprocess.run(
        [sys.executable, "-m", "swag_dist", "pack", file, "--out", folder, *sizes], check=True
    )


def spread(values: list[float], digits: int, factor: float = 1) -> str:
    return f"{factor * np.mean(values):.{digits}f} ± {factor * np.std(values, ddof=1):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", type=Path, default=Path("runs"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not (digits := options.storage / "digits-28").exists():
        pack_digits(digits)
    runs = []
    for seed in range(options.seeds):
        settings = [
            f"run.storage={options.storage}",
            f"run.name=compare-{seed}",
            f"run.seed={seed}",
        ]
        settings += ["swag.chains=2", "swag.mode=independent", f"baselines.methods={METHODS}"]
        settings += [
            f"evaluate.ood={digits}",
            "evaluate.shift=[]",
            "evaluate.ranks=[]",
            "evaluate.geometry=0",
        ]
        command = [sys.executable, "-m", "swag_dist", "train", "fashion-compare", *settings]
        if not (results := options.storage / f"compare-{seed}/results.json").exists():
            subprocess.run([*command, "tracking.enabled=false"], check=True, stdout=sys.stderr)
        runs.append(json.loads(results.read_text()))

    print(
        "| Method | NLL | Accuracy, % | ECE | AUROC | Epochs | Passes |\n|---|---|---|---|---|---|---|"
    )
    for name in sorted(runs[0]["test"], key=lambda n: sum(run["test"][n]["nll"] for run in runs)):
        test = {
            metric: [run["test"][name][metric] for run in runs] for metric in runs[0]["test"][name]
        }
        passes = sorted({run["cost"][name]["forward_passes"] for run in runs})
        cells = [spread(test["nll"], 3), spread(test["accuracy"], 1, 100), spread(test["ece"], 3)]
        cells += [spread([run["ood"][name]["auroc"] for run in runs], 2)]
        cells += [str(runs[0]["cost"][name]["epochs"]), " or ".join(map(str, passes))]
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
