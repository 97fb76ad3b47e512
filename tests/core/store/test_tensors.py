"""Files of named tensors."""

import random

import pytest
import torch

from swag_dist.core.store.location import Location
from swag_dist.core.store.tensors import read_tensors, write_tensors

DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.complex64]
SHAPES = [(), (0,), (1,), (3,), (2, 0, 3), (5, 7), (300_000,)]


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_tensors_is_read_back_in_order_and_aligned(tmp_path, seed):
    choose, folder = random.Random(seed).choice, Location.of(tmp_path)
    torch.manual_seed(seed)
    tensors = {f"é{-i}": torch.randn(choose(SHAPES)).to(choose(DTYPES)) for i in range(5 * seed)}
    read = read_tensors(folder, write_tensors(folder, "t.arrow", tensors))
    assert list(read) == list(tensors)
    for name, tensor in read.items():
        torch.testing.assert_close(tensor, tensors[name], rtol=0, atol=0)
        assert tensor.data_ptr() % tensor.itemsize == 0
