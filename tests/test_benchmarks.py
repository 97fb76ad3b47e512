import importlib
import itertools
import pkgutil

import numpy as np
import pytest
import torch
from PIL import Image

import benchmarks
from benchmarks.paper.__main__ import main as paper
from benchmarks.paper.training import augmented


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [found.name for found in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_a_benchmark_imports_only_names_that_exist(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        assert not error.name.startswith(("swag_dist", "benchmarks"))
        pytest.skip(f"needs {error.name}")


@pytest.mark.long
def test_the_paper_s_training_ends_the_same_if_it_is_stopped_after_every_epoch(tmp_path, capsys):
    generator = np.random.default_rng(0)
    for split, label, index in itertools.product(("train", "test"), range(10), range(2)):
        (folder := tmp_path / "images" / split / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype="u1")).save(
            folder / f"{index}.png"
        )
    paper([f"{tmp_path}/parts", f"--images={tmp_path}/images"])

    def printed(storage, *more):
        paper([f"{tmp_path}/parts", "--rehearse", f"--storage={tmp_path / storage}", *more])
        return capsys.readouterr().out

    whole, stops = printed("whole"), 0
    while "The time is up" in (resumed := printed("stopped", "--minutes=0")):
        stops += 1
    assert stops == 7 and "| SWAG-Diagonal |" in whole and resumed == whole
    for name in ("sgd.pt", "swag.pt"):
        states = [
            torch.load(next((tmp_path / run).glob(f"*/{name}"))) for run in ("whole", "stopped")
        ]
        for part in ("model", "swag"):
            torch.testing.assert_close(states[0][part], states[1][part], rtol=0, atol=0)


def test_the_paper_s_augmentation_shifts_on_black_and_mirrors():
    image = torch.arange(1, 49, dtype=torch.uint8).view(1, 4, 4, 3)
    padded = torch.nn.functional.pad(image[0], (0, 0, 1, 1, 1, 1))
    crops = [padded[top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    torch.manual_seed(0)
    found = augmented(image, torch.zeros(300, dtype=torch.long), 1)
    assert torch.equal(
        found.unique(dim=0), torch.stack([*crops, *(c.flip(1) for c in crops)]).unique(dim=0)
    )
