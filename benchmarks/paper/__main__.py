"""The paper's figures for VGG-16 on CIFAR-10 or CIFAR-100, beside ours, on one GPU and without Ray or a network.

    python -m benchmarks.paper PARTS --images FOLDER    # once: cut the images into files of under 50 MB
    python -m benchmarks.paper PARTS [--minutes 9]      # the same command goes on, also after a kill
    python -m benchmarks.paper PARTS --rehearse         # a few steps on a few images, also on a CPU

FOLDER has `train/` and `test/`, each with a folder of PNG files for each class. As in the paper, all 50,000 training
images are trained on, so nothing is calibrated. SGD and SWAG share their first 80 epochs, in which their rates agree.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.paper.parts import read_parts, write_parts
from benchmarks.paper.training import Training, normalised
from swag_dist.training.config.load import change, load_config
from swag_dist.training.config.schedule import shared_epochs
from swag_dist.training.config.schema import Config
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.classification import Classification

# The test NLL by the number of classes, from experiments/train/README.md of wjmaddox/swa_gaussian.
PUBLISHED = {
    10: {"SGD": 0.33, "SWA": 0.26, "SWAG-Diagonal": 0.22, "SWAG": 0.20},
    100: {"SGD": 1.73, "SWA": 1.28, "SWAG-Diagonal": 1.02, "SWAG": 0.95},
}
REHEARSAL = {
    "train.epochs": 4,
    "train.batch_size": 10,
    "swag.start_epoch": 2,
    "swag.max_rank": 2,
    "evaluate.num_samples": 2,
}
_REHEARSED_IMAGES, _PREDICTED_AT_A_TIME = 20, 1000


@torch.no_grad()
def figures(
    sgd: Training, swag: Training, images: Tensor, labels: Tensor
) -> dict[str, dict[str, float]]:
    """Return each method's test metrics."""
    classes, settings = int(swag.labels.max()) + 1, swag.config.evaluate
    task = Classification(Arrays(inputs={}, classes=list(map(str, range(classes)))))
    batches, posterior = (
        normalised(images, swag.config).split(_PREDICTED_AT_A_TIME),
        swag.swag.posterior(),
    )

    def predicted(training: Training) -> Tensor:
        return torch.cat([task.statistics(training.model.eval()(x)) for x in batches]).cpu()

    def averaged(draws: int, scale: float, rank: int | None = None) -> Tensor:
        total = torch.zeros(())
        for draw in range(draws):
            posterior.sample_into(swag.model, draw, scale=scale, rank=rank)
            total = total + predicted(swag)
        return total / draws

    predictions = {
        "SGD": predicted(sgd),
        "SWA": averaged(1, scale=0),
        "SWAG-Diagonal": averaged(settings.num_samples, settings.diag_scale, rank=0),
        "SWAG": averaged(settings.num_samples, settings.scale),
    }
    return {name: task.metrics(values, labels.cpu()) for name, values in predictions.items()}


def train(
    config: Config, images: Tensor, labels: Tensor, folder: Path, deadline: float
) -> list[Training] | None:
    """Return the finished trainings of SGD and of SWAG, or None if the time ran out."""
    folder.mkdir(parents=True, exist_ok=True)
    annealed, epochs = change(config, {"train.schedule": "annealed"}), config.train.epochs
    shared = Training(config, images, labels, folder / "shared.pt")
    sgd = Training(annealed, images, labels, folder / "sgd.pt")
    swag = Training(config, images, labels, folder / "swag.pt", collects=True)
    is_finished = shared.run(
        shared_epochs(config, annealed, shared.schedule.epoch_steps), deadline
    ) and all(training.run(epochs, deadline, shared.file) for training in (swag, sgd))
    return [sgd, swag] if is_finished else None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", type=Path, metavar="PARTS")
    parser.add_argument("--images", type=Path, metavar="FOLDER")
    parser.add_argument("--storage", type=Path, default=Path("runs/paper"))
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="after which it saves and stops"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args(arguments)
    if options.images:
        write_parts(options.images, options.parts)
        return
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("There is no GPU, and on a CPU this would take days. Try --rehearse.")
    deadline, device = (
        time.monotonic() + 60 * options.minutes,
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    torch.backends.cudnn.benchmark = True
    tensors = [*read_parts(options.parts, "train"), *read_parts(options.parts, "test")]
    if (classes := int(tensors[1].max()) + 1) not in PUBLISHED:
        parser.error(
            f"{options.parts} has {classes} classes, so it is neither CIFAR-10 nor CIFAR-100."
        )
    config = change(load_config(f"cifar{classes}-vgg16"), {"run.seed": options.seed})
    if options.rehearse:
        config = change(config, REHEARSAL)
        tensors = [t[torch.linspace(0, len(t) - 1, _REHEARSED_IMAGES).long()] for t in tensors]
    images, labels, *test = (tensor.to(device) for tensor in tensors)
    folder = options.storage / f"cifar{classes}-{'rehearsal-' * options.rehearse}seed{options.seed}"
    if not (trainings := train(config, images, labels, folder, deadline)):
        print("The time is up. The same command goes on from here.")
        return
    print("| Method | NLL | The paper's | Accuracy, % | ECE |\n|---|---|---|---|---|")
    for name, found in figures(*trainings, *test).items():
        cells = [
            f"{found['nll']:.3f}",
            f"{PUBLISHED[classes][name]:.2f}",
            f"{100 * found['accuracy']:.1f}",
        ]
        print(f"| {name} | {' | '.join(cells)} | {found['ece_equal_mass']:.3f} |")
    if options.rehearse:
        print("\nA rehearsal's figures mean nothing.")


if __name__ == "__main__":
    main()
