"""What the cascade and the student keep of SWAG's gain on Fashion-MNIST, and what `--max-error` flags.

    python -m benchmarks.cheap [--storage runs/cheap]

It trains `fashion-mlp` with 3 seeds, and resumes. Out of domain are scikit-learn's digits.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.measure import command, spread
from swag_dist import Predictor

METHODS = ("swa_temperature", "swag_distilled", "swag_cascade", "swag_calibrated")


def pack_digits(folder: Path) -> None:
    """Pack scikit-learn's digits, enlarged to 28 × 28."""
    digits = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in digits.images]
    x = np.stack([np.pad(image.resize((20, 20), Image.Resampling.BICUBIC), 4) for image in images])
    np.savez(file := folder.with_suffix(".npz"), x=x, y=digits.target)
    command("pack", file, "--out", folder, "--validation-size", 0, "--test-size", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", type=Path, default=Path("runs/cheap"))
    storage = parser.parse_args().storage.absolute()
    storage.mkdir(parents=True, exist_ok=True)
    if not (digits := storage / "digits-28").exists():
        pack_digits(digits)
    if not (fashion := storage / "fashion").exists():
        command("pack", "fashion-mnist", "--out", fashion)
    runs = [storage / f"seed{seed}" for seed in range(3)]
    for seed, run in enumerate(runs):
        settings = [f"run.storage={storage}", f"run.name={run.name}", f"run.seed={seed}"]
        settings += ["evaluate.max_passes=7", "distill.epochs=10", f"evaluate.ood={digits}"]
        command("train", "fashion-mlp", *settings, "tracking.enabled=false", "--no-ray")
    results = [json.loads((run / "results.json").read_text()) for run in runs]

    def figure(table: str, method: str, key: str) -> np.ndarray:
        return np.array([result[table][method][key] for result in results])

    worst, best = (figure("test", method, "nll") for method in (METHODS[0], METHODS[-1]))
    print("| Method | Passes | NLL | Share of the gain, by seed | AUROC | AURC |")
    for method in METHODS:
        gain = worst - figure("test", method, "nll")
        by_seed = ", ".join(f"{share:.0%}" for share in gain / (worst - best))
        cells = [
            spread(figure("cost", method, "forward_passes"), 1),
            spread(figure("test", method, "nll"), 4),
            f"{gain.sum() / (worst - best).sum():.0%} ({by_seed})",
            spread(figure("ood", method, "auroc"), 2),
            spread(figure("test", method, "aurc"), 4),
        ]
        print(f"| `{method}` | {' | '.join(cells)} |")
    for run in runs:
        frame = Predictor(run).predict(fashion, max_error=0.02)
        kept = frame[~frame["review"]]
        wrong = (kept["label"] != kept["target"]).mean()
        print(
            f"{run.name}: --max-error 0.02 leaves {len(kept) / len(frame):.1%}, {wrong:.2%} wrong"
        )


if __name__ == "__main__":
    main()
