import numpy as np
import pytest
import torch
from scipy import ndimage

from swag_dist.errors import UsageError
from swag_dist.training.config.sections.evaluate import CORRUPTION_NAMES
from swag_dist.training.data.corrupted import CorruptedSplit, check_shift, chosen_corruptions
from swag_dist.training.data.kinds.images import corruptions
from tests.support.runs import data_of, image_arrays, on_datasets, pack_arrays, small


def inverted(images, strength):
    return 1 - images


def flattened(images, strength):
    return images.flatten(1)


def joined(split, *ranges):
    batches = [batch for span in ranges or [(0, split.examples)] for batch in split.batches(*span)]
    return [torch.cat([batch[name] for batch in batches]) for name in "xy"]


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 45), (3, 2, 2)])
@pytest.mark.parametrize("name", CORRUPTION_NAMES)
def test_a_stronger_corruption_changes_more_and_stays_an_image(name, shape):
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(
        torch.rand(50, shape[0], 5, 5), shape[1:], mode="bilinear"
    )
    before = images.clone()
    weak, strong = (getattr(corruptions, name)(images, strength) for strength in (1 / 3, 1.0))
    assert torch.equal(images, before) and strong.shape == images.shape
    assert strong.min() >= 0 and strong.max() <= 1 + 1e-6
    assert (weak - images).abs().mean() <= (strong - images).abs().mean()
    assert shape[1] == 2 or (weak - images).abs().mean() > 1e-4


def test_blur_and_rotation_are_scipy_s_also_on_an_oblong_image():
    torch.manual_seed(0)
    image = torch.rand(1, 1, 20, 31, dtype=torch.float64)
    blurred = ndimage.gaussian_filter(image[0, 0].numpy(), 1, mode="nearest", truncate=3)
    np.testing.assert_allclose(corruptions.blur(image, 1)[0, 0], blurred, atol=1e-9)
    turned = [
        ndimage.rotate(image[0, 0].numpy(), a, reshape=False, order=1, mode="nearest")
        for a in (30, -30)
    ]
    found = corruptions.rotation(image, 1)[0, 0].numpy()
    assert min(np.abs(found - expected).max() for expected in turned) < 1e-5


def test_a_function_gets_pixels_from_0_to_1_of_a_sample_of_all_classes(images, tmp_path):
    data = data_of(small(images, tmp_path))
    x, y = joined(
        split := CorruptedSplit(data.ordered("test"), data.spec, [f"{__name__}:inverted"], 40, 0)
    )
    pixels, labels = (array[split.metadata["groups"]] for array in image_arrays(301, 1))
    np.testing.assert_allclose(
        x[:, 0] * data.spec.std[0] + data.spec.mean[0], 255 - pixels, atol=1e-3
    )
    assert y.tolist() == labels.tolist() and len(y) == 120 and set(labels) == {0, 1, 2}


def test_any_ranges_give_the_same_examples_streamed_or_not_and_leave_the_generator_alone(
    images, tmp_path
):
    found, state = [], torch.get_rng_state()
    for memory, ranges in ((512, []), (0.001, [(0, 7), (7, 100), (100, 101), (101, 180)])):
        data = data_of(
            small(images, tmp_path, {"data.memory_mb": memory, "evaluate.batch_size": 16})
        )
        found.append(
            joined(
                CorruptedSplit(data.ordered("test"), data.spec, CORRUPTION_NAMES, 10, 0), *ranges
            )
        )
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (6, 14)),  # so 252 examples, beside 1,301 clean ones
        ({"evaluate.shift": []}, (0, 0)),
        ({"task.name": "tests.support.lab:Noisy"}, (0, 0)),
        ({"evaluate.shift": [0.5]}, (0, 0)),
        ({"evaluate.shift": ["blur", "blur"]}, (1, 200)),
        ({"evaluate.shift_examples": 1000}, (6, 50)),
    ],
)
def test_images_get_a_small_sample_by_default(images, tmp_path, changes, expected):
    names, examples = chosen_corruptions(
        data_of(small(images, tmp_path, {"evaluate.shift": None} | changes))
    )
    assert (len(names), examples) == expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("blurr", "Did you mean"),
        (-1, "a number above 0"),
        (f"{__name__}:flattened", r"of the shape that it gets, \(2, 1, 6, 6\), not \(2, 36\)"),
        (f"{__name__}:joined", "The corruption .*joined failed with"),
        (f"{__name__}:invert", "has no 'invert'"),
    ],
)
def test_a_bad_corruption_is_refused_before_training(images, tmp_path, entry, message):
    with pytest.raises(UsageError, match=message):
        check_shift(data_of(small(images, tmp_path, {"evaluate.shift": [entry]})))


def test_other_inputs_get_no_corruption_of_images_but_take_a_function(tmp_path):
    x, y = image_arrays(2000, 0)
    packed = pack_arrays(
        tmp_path / "rows", {"train": (x.reshape(-1, 36), y)}, validation=600, test=600
    )
    assert chosen_corruptions(data_of(small(packed, tmp_path, {"evaluate.shift": None}))) == ([], 0)
    with pytest.raises(UsageError, match="blur needs images"):
        check_shift(data_of(small(packed, tmp_path, {"evaluate.shift": ["blur"]})))
    data = data_of(on_datasets(tmp_path, {"evaluate.shift": [f"{__name__}:inverted"]}))
    check_shift(data)
    split = CorruptedSplit(data.ordered("test"), data.spec, *chosen_corruptions(data), 0)
    torch.testing.assert_close(
        joined(split)[0], 1 - joined(data.ordered("test"))[0][split.metadata["groups"]]
    )
