"""The settings that match the preprocessing of the paper's recipes."""

import numpy as np
import pytest
import torch
from PIL import Image

from swag_dist import Predictor, SwagError
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.kinds.images.files import to_array
from tests.support.runs import CNN, command, complete, data_of, small


@pytest.mark.parametrize("fill", ["mean", "black"])
def test_a_shift_uncovers_the_colour_that_is_asked_for(images, tmp_path, fill):
    data = data_of(small(images, tmp_path, {"data.augment": {"crop": 2, "fill": fill}}))
    spec, stored = data.shards.spec, np.full((1, 6, 6), 200, np.uint8)
    shifted = data.loader("train").preprocess({"x": stored}, np.zeros((1, 7)))["x"][0, 0]
    expected = torch.full((6, 6), spec.mean[0] if fill == "mean" else 0.0)
    expected[2:, 2:] = 200
    torch.testing.assert_close(shifted * spec.std[0] + spec.mean[0], expected, atol=1e-3, rtol=0)


def test_a_central_crop_is_resizing_to_256_and_cutting_out_224():
    pixels = np.random.default_rng(0).integers(256, size=(512, 768, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    expected = np.asarray(image.resize((384, 256), Image.Resampling.BILINEAR))[16:240, 80:304]
    assert np.array_equal(to_array(image, (3, 224, 224), None, 0.875), expected.transpose(2, 0, 1))


def test_predict_crops_files_as_evaluation_does_and_arrays_are_refused(images, tmp_path):
    generator = np.random.default_rng(0)
    for split, index in ((split, index) for split in ("train", "test") for index in range(40)):
        (folder := tmp_path / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(12 + index, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    command("pack", tmp_path / "train", "--test", tmp_path / "test", "--out", tmp_path / "packed")
    changes = {"data.center_crop": 0.5, "data.image_size": 8, "train.batch_size": 8}
    results = complete(config := small(tmp_path / "packed", tmp_path, changes))
    predictor = Predictor(folder_of(config).root.uri, method="swa")
    true = [predictor.predict(tmp_path / "test" / label)[f"probability_{label}"] for label in "01"]
    assert -np.log(np.concatenate(true)).mean() == pytest.approx(results["test"]["swa"]["nll"])
    with pytest.raises(SwagError, match="applies to image files"):
        data_of(small(images, tmp_path, {"data.center_crop": 0.5}))


def test_batchnorm_can_be_refreshed_on_the_same_whole_augmented_epoch_each_time(images, tmp_path):
    changes = {"evaluate.batchnorm_augment": True, "evaluate.batchnorm_examples": 10**6}
    changes |= {"data.augment": {"crop": 2}, "train.batch_size": 40}
    data, seen = data_of(small(images, tmp_path, CNN | changes)), []
    for _ in range(2):
        data.refresh_batchnorm(
            torch.nn.BatchNorm2d(1), lambda model, b: seen.append(b["x"]) or model(b["x"])
        )
    first, second = torch.cat(seen).chunk(2)
    assert len(first) == 400 and torch.equal(first, second)
    assert (first == 0).float().mean() > 0.2  # the uncovered borders
