"""SWAG against an ensemble of the same cost, and against each method of the paper. All get as much tuning.

    python -m benchmarks.claims fashion cifar100 methods --cifar100 FOLDER [--jobs 2]

Each method tries the recipes of `cases.py` with seed 0. It keeps the one with the lowest product of two NLLs: on the
validation set, and on that set under the package's six corruptions. That recipe is scored with 3 seeds on the test
set, and under the six other corruptions of `unseen.py`. The same command resumes.

FOLDER has CIFAR-100's images in `train/` and `test/`. The case `methods` needs the extra `laplace`.
"""

import argparse
import math
import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.claims.cases import CASES, Case, Settings
from benchmarks.claims.runs import Figures, Scoring, score
from benchmarks.claims.show import Try, print_choices, print_table
from benchmarks.measure import command
from swag_dist.training.sources import open_data


def _best(case: Case, label: str, tries: list[Try]) -> Try:
    """Return the try that a row uses."""
    row = case.rows[label]
    if row.follows:
        return _best(case, row.follows, tries)
    limit = _best(case, row.rival, tries)[1][row.rival]["nll"] if row.rival else math.inf

    def badness(tried: Try) -> tuple[bool, float]:
        figures = tried[1][label]
        return figures["nll"] > limit, figures["nll"] * figures["corrupted_nll"]

    return min((tried for tried in tries if label in tried[1]), key=badness)


def choose(name: str, common: Settings, pool: Executor) -> dict[str, Settings]:
    """Return each row's best recipe on validation data."""
    case, tries = CASES[name], []
    for family, recipes in case.tries.items():
        rows = tuple(label for label, row in case.rows.items() if row.family == family)
        tries += [Scoring(name, common, recipe, 0, "validation", rows) for recipe in recipes]
    open_data(tries[0].config)  # which packs it, before the processes need it
    scored = list(zip((scoring.recipe for scoring in tries), pool.map(score, tries), strict=True))
    chosen = {label: _best(case, label, scored)[0] for label in case.rows}
    print_choices(case, scored, chosen)
    return chosen


def measure(name: str, common: Settings, seeds: int, pool: Executor) -> None:
    chosen, rows_by_recipe = choose(name, common, pool), {}
    for label, recipe in chosen.items():
        rows_by_recipe.setdefault(tuple(recipe.items()), []).append(label)
    tests = [
        Scoring(name, common, dict(recipe), seed, "test", tuple(rows))
        for seed in range(seeds)
        for recipe, rows in rows_by_recipe.items()
    ]
    by_row: dict[str, list[Figures]] = {label: [] for label in chosen}
    for found in pool.map(score, tests):
        for label, figures in found.items():
            by_row[label].append(figures)
    print_table(CASES[name], by_row)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--cifar100", type=Path, metavar="FOLDER")
    parser.add_argument("--storage", type=Path, default=Path("runs/claims"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on a core each")
    options = parser.parse_args()
    storage = options.storage.absolute()
    if "cifar100" in options.cases and not (packed := storage / "cifar100-packed").exists():
        if not options.cifar100:
            parser.error("The case cifar100 needs --cifar100 FOLDER.")
        command("pack", options.cifar100, "--validation-size", 5000, "--out", packed)
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawning, torch.set_num_threads, (1,)) as pool:
        for name in options.cases:
            source = {"data.source": str(packed)} if name == "cifar100" else {}
            measure(name, source | {"run.storage": str(storage)}, options.seeds, pool)


if __name__ == "__main__":
    main()
