"""Image files are decoded in other processes, at a reduced size where that is enough, and only once."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from swag_dist import SwagError
from swag_dist.errors import UsageError
from swag_dist.training.data.kinds.images.files import resized_crop_box, to_array
from swag_dist.training.data.kinds.images.kind import Images
from swag_dist.training.data.prefetch import in_processes, read_ahead
from swag_dist.training.data.schema.inputs import Field
from tests.support.runs import command, data_of, small


def smooth(seed, size=(200, 120)):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index in range(100):
        (folder / f"raw/{index % 2}").mkdir(parents=True, exist_ok=True)
        smooth(index).save(folder / f"raw/{index % 2}/{index}.jpg")
    command("pack", folder / "raw", "--out", folder / "packed")
    return folder / "packed"


AUGMENTED = {
    "data.augment": {"resized_crop": True, "flip": True},
    "data.image_size": 128,
    "train.batch_size": 16,
}


@pytest.mark.parametrize("memory_mb", [0.05, 512])
def test_a_step_s_batch_is_the_same_for_any_number_of_processes_and_after_a_resume(
    photos, tmp_path, memory_mb
):
    def batches(processes, first_step=0):
        config = small(
            photos,
            tmp_path,
            AUGMENTED | {"data.loader_threads": processes, "data.memory_mb": memory_mb},
        )
        loader = data_of(config).loader("train")
        return [*loader.epoch(7, 16, 0, 1, first_step), *loader.in_order(16)]

    state, alone = torch.get_rng_state(), batches(0)
    for found, expected in ((batches(2), alone), (batches(1, 2), alone[2:])):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(alone) == 10 and torch.equal(state, torch.get_rng_state())


def test_an_augmented_refresh_decodes_once_for_all_draws(photos, tmp_path, monkeypatch):
    changes = {
        "evaluate.batchnorm_augment": True,
        "evaluate.batchnorm_examples": 40,
        "data.loader_threads": 0,
    }
    data, seen = data_of(small(photos, tmp_path, AUGMENTED | changes)), []
    for _ in range(2):
        data.refresh_batchnorm(
            torch.nn.BatchNorm2d(3), lambda model, batch: seen.append(model(batch["x"]))
        )
        monkeypatch.setattr(Images, "decode", None)
    assert [len(block) for block in seen] == [16] * 6
    torch.testing.assert_close(seen[:3], seen[3:], rtol=0, atol=0)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_crop_of_a_reduced_jpeg_is_that_of_the_whole_one(orientation):
    upright, content, tags = smooth(0, (900, 400)), io.BytesIO(), Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    (upright.rotate(90, expand=True) if orientation == 6 else upright).save(
        content, "JPEG", quality=95, exif=tags
    )
    spec = Images(inputs={"x": Field(dtype="uint8", shape=[3, 32, 32])})
    for uniforms in np.random.default_rng(0).random((10, 7)):
        whole = to_array(upright, (3, 32, 32), resized_crop_box(uniforms, 900 / 400))
        # The crop's edges are rounded to pixels of the reduced image.
        assert np.abs(spec.decode(content.getvalue(), uniforms) - whole.astype(int)).mean() < 3


def checked(item):
    if item == 5:
        raise UsageError("5.jpg is broken.")
    return item


def test_an_error_comes_in_its_turn_and_in_its_own_words():
    for results in (
        in_processes(checked, range(9), 2, pinned=False),
        read_ahead(map(checked, range(9))),
    ):
        assert [next(results) for _ in range(5)] == list(range(5))
        with pytest.raises(SwagError, match=r"^5.jpg is broken.$"):
            next(results)
