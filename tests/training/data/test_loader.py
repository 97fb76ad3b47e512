from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swag_dist.core.posterior.vector import share
from swag_dist.core.store.location import Location
from swag_dist.training.config.sections.data import AugmentConfig
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.kinds.images import augment
from swag_dist.training.data.loader import Loader, Preprocessor
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.shards import Shards, write_shard

CPU = torch.device("cpu")


def numbered(folder, sizes, memory):
    """A loader whose targets number the examples."""
    folder, records = Location.of(folder), []
    for index, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        block = {"x": ids[:, None].astype(np.float32), "y": ids}
        records.append(write_shard(folder, f"{index}.tar", [block], 0))
    spec = Arrays(inputs={"x": Field(dtype="float32", shape=[1])})
    return Loader(Shards(folder, records), Preprocessor(spec, CPU), memory)


def ids(batches):
    return [batch["y"].tolist() for batch in batches]


@given(
    st.sampled_from([[7, 3, 1], [11], [1] * 9, [20, 1, 13, 6]]),
    st.integers(1, 3),
    st.integers(3, 8),
    st.sampled_from([1, 200, 1e9]),
    st.sampled_from([1, 100, 1 << 20]),
)
def test_ranks_take_equal_steps_without_repeats_and_replay_from_any_step(
    tmp_path_factory, sizes, ranks, batch, memory, block
):
    loader = numbered(tmp_path_factory.mktemp("shards"), sizes, memory)
    epochs = [ids(loader.epoch(5, batch, rank, ranks)) for rank in range(ranks)]
    steps = [[i for part in step for i in part] for step in zip(*epochs, strict=True)]
    assert [len(step) for step in steps] == [batch] * (sum(sizes) // batch)
    assert len({i for step in steps for i in step}) == len(steps) * batch
    with mock.patch("swag_dist.training.data.loader._CPU_BLOCK_VALUES", block):
        for first in range(len(steps)):
            assert ids(loader.epoch(5, batch, ranks - 1, ranks, first)) == epochs[-1][first:]
    parts = [
        i
        for rank in range(ranks)
        for b in ids(loader.in_order(batch, *share(0, loader.examples, rank, ranks)))
        for i in b
    ]
    assert parts == list(range(sum(sizes)))


@pytest.mark.parametrize("memory", [500, 1e9])
def test_epochs_differ_in_order(tmp_path, memory):
    loader = numbered(tmp_path, [20] * 5, memory)
    assert loader.streams == (memory == 500)
    assert ids(loader.epoch(1, 10, 0, 1)) != ids(loader.epoch(2, 10, 0, 1))


def test_the_subset_covers_sorted_shards_and_is_the_same_when_streamed(tmp_path):
    held, streamed = (numbered(tmp_path, [50] * 4, m).subset(80, 0)["y"] for m in (1e9, 1))
    assert held.tolist() == streamed.tolist() and len(set(held)) == 80
    assert min(np.bincount(held[:40] // 50, minlength=4)) >= 4


def test_augmented_global_batches_do_not_depend_on_the_replicas(images):
    dataset = Dataset.open(Location.of(images))
    settings = AugmentConfig(crop=1, flip=True, resized_crop=True)
    loader, plain = (
        Loader(dataset.splits["train"], Preprocessor(dataset.spec, CPU, s), 1e9)
        for s in (settings, None)
    )
    whole = next(loader.epoch(3, 10, 0, 1))["x"]
    torch.testing.assert_close(
        torch.cat([next(loader.epoch(3, 10, r, 3))["x"] for r in range(3)]), whole
    )
    assert not torch.equal(whole, next(plain.epoch(3, 10, 0, 1))["x"])
    assert torch.equal(next(loader.in_order(9))["x"], next(plain.in_order(9))["x"])


def test_crop_flip_and_resized_crop_move_the_right_pixels():
    image = torch.arange(1.0, 10).view(1, 1, 3, 3)
    uniforms = np.array([[1, 0.5, 0, 0, 0.0, 0.5, 0.0]])
    moved = augment.crop_and_flip(image, uniforms, AugmentConfig(crop=1, flip=True))
    assert moved[0, 0].tolist() == [[0, 0, 0], [3, 2, 1], [6, 5, 4]]
    torch.testing.assert_close(augment.resized_crop(image, uniforms), image)
    quarter = np.array([(0.25 - 0.08) / 0.92, 0.5, 1, 0])
    assert augment.resized_crop_box(quarter, 1) == pytest.approx((0.5, 0, 1, 0.5))
