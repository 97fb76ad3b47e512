"""NLL against training cost and against passes: one network, an ensemble and SWAG, each tuned.

    python -m benchmarks.frontier --cifar100 FOLDER [--jobs 2]

FOLDER has CIFAR-100's images in `train/` and `test/`. Without it, only Fashion-MNIST is run. Each
family tries the recipes of `cases.py` with seed 0, and keeps its best on validation data. Those are
then scored on the test set with 3 seeds. Every method has a fitted temperature. It resumes.
"""

import argparse
import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.compare import pack_digits
from benchmarks.frontier.cases import CASES, Case, Settings
from benchmarks.frontier.runs import config_of, seed_points, validation_nlls
from benchmarks.frontier.show import Measured, print_table, print_tries, save_plot
from benchmarks.measure import command
from swag_dist.training.config.schema import Config
from swag_dist.training.data.prepare import prepare_data


def tried_configs(case: Case, common: Settings) -> list[Config]:
    together = zip(*case.tries.values(), strict=True)
    return [
        config_of(case, common, dict(zip(case.tries, values, strict=True)), 0)
        for values in together
    ]


def measure(case: Case, common: Settings, seeds: int, pool: Executor) -> Measured:
    tried = tried_configs(case, common)
    prepare_data(tried[0])
    nlls = list(pool.map(partial(validation_nlls, case), tried))
    print_tries(case, nlls)
    best = {f: min(range(len(tried)), key=lambda index: nlls[index][f]) for f in case.tries}
    chosen = {family: case.tries[family][index] for family, index in best.items()}
    best["mean"] = best["swag"]  # it is scored in the same run
    runs = [{family: tried[index] for family, index in best.items()}]
    runs += [dict.fromkeys(best, config_of(case, common, chosen, seed)) for seed in range(1, seeds)]
    by_seed = list(pool.map(partial(seed_points, case), runs))
    measured = {family: [of_seed[family] for of_seed in by_seed] for family in best}
    print_table(case, measured)
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cifar100", type=Path, metavar="FOLDER")
    parser.add_argument("--storage", type=Path, default=Path("runs/frontier"))
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on a core each")
    parser.add_argument("--bf16", action="store_true", help="for CIFAR, if the processor has it")
    options = parser.parse_args()
    storage = options.storage.absolute()
    if not (digits := storage / "digits-28").exists():
        pack_digits(digits)
    data = {"fashion": {"evaluate.ood": str(digits)}}
    if options.cifar100:
        if not (packed := storage / "cifar100-packed").exists():
            command("pack", options.cifar100, "--validation-size", 5000, "--out", packed)
        data["cifar100"] = {
            "data.source": str(packed),
            "train.precision": "bf16" if options.bf16 else "fp32",
        }
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, spawning, torch.set_num_threads, (1,)) as pool:
        results = [
            (
                CASES[name],
                measure(CASES[name], source | {"run.storage": str(storage)}, options.seeds, pool),
            )
            for name, source in data.items()
        ]
    save_plot(results, storage / "frontier.png")
    print(f"\nPlot: {storage / 'frontier.png'}")


if __name__ == "__main__":
    main()
