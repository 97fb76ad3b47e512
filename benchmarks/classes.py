"""The peak memory of a run with 1,000 classes, and with ten times the test examples (Linux).

python -m benchmarks.classes
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import command, report

CLASSES, FEATURES, VALIDATION = 1000, 32, 50_000


def run(folder: Path, test_examples: int) -> tuple[float, int]:
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(CLASSES, FEATURES))
    y = generator.integers(CLASSES, size=20_000 + VALIDATION + test_examples)
    x = (centres[y] + generator.normal(size=(len(y), FEATURES))).astype(np.float32)
    np.savez(raw := folder / f"{test_examples}.npz", x=x, y=y)
    packed = folder / f"packed{test_examples}"
    sizes = ["--validation-size", VALIDATION, "--test-size", test_examples]
    command("pack", raw, "--out", packed, "--task", "classification", *sizes)
    settings = {
        "data.source": packed,
        "data.validation": "null",
        "model.args.hidden": "[32]",
        "train.epochs": 4,
        "swag.start_epoch": 1,
        "evaluate.num_samples": 10,
        "run.storage": folder,
        "run.name": f"run{test_examples}",
        "tracking.enabled": "false",
    }
    overrides = (f"{key}={value}" for key, value in settings.items())
    return command("train", "fashion-mlp", *overrides, "--no-ray", memory="VmHWM")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = run(Path(folder), 50_000)
        report("50,000 validation and test examples", f"{peak / 1e9:.2f} GB", f"{seconds:.0f} s")
        seconds, larger = run(Path(folder), 500_000)
        detail = f"{larger / 1e9:.2f} GB, {seconds:.0f} s"
        report("Ten times the test examples", f"{larger / peak:.2f}× memory", detail)


if __name__ == "__main__":
    main()
