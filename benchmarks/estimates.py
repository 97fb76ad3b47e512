"""What `swag-dist doctor` expects of a job, against what the job then takes.

    python -m benchmarks.estimates [CONFIG ...]

Each config is examined and then trained in a new folder, on this machine's Ray and with MLflow's default store.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import report

UNITS = {"s": 1, "min": 60, "h": 3600, "MB": 1e6, "GB": 1e9}


def timed(folder: str, *arguments: str) -> tuple[float, str]:
    started, command = time.perf_counter(), [sys.executable, "-m", "swag_dist", *arguments]
    output = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)
    return time.perf_counter() - started, output


def expected(check: str, output: str) -> float:
    number, unit = re.search(rf"ok +{check} .*?about ([\d.,]+) (\w+)", output).groups()
    return float(number.replace(",", "")) * UNITS[unit]


def main() -> None:
    for config in sys.argv[1:] or ["demo", "fashion-mlp", "fashion-cnn"]:
        with tempfile.TemporaryDirectory() as folder:
            examining, output = timed(folder, "doctor", config)
            seconds, _ = timed(folder, "train", config)
            files = Path(folder, "runs", Path(config).stem).rglob("*")
            size = sum(file.stat().st_size for file in files if file.is_file())
        print(*output.splitlines()[-5:], sep="\n", file=sys.stderr)
        detail = f"{expected('time', output):.0f} s against {seconds:.0f} s; the doctor took {examining:.0f} s"
        report(
            f"{config}: expected time over the true one",
            f"{expected('time', output) / seconds:.2f}×",
            detail,
        )
        report(
            f"{config}: expected storage",
            f"{expected('space', output) / size:.2f}×",
            f"{size / 1e6:.1f} MB",
        )


if __name__ == "__main__":
    main()
