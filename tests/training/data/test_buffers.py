import torch

from swag_dist.training.data.batch import standardiser
from swag_dist.training.data.buffers import BufferPool


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    pool = BufferPool()
    first = pool.empty((4, 100))
    address, view = first.data_ptr(), first[1:].numpy()[1:]
    del first
    second = pool.empty((4, 100))
    assert second.data_ptr() != address
    del view
    assert pool.empty((3, 100)).data_ptr() == address


def test_a_large_batch_of_pixels_is_standardised_to_the_same_bits_as_its_parts():
    x = torch.randint(
        256, (40, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    standardised = standardiser(
        [120.3, 99.9, 7.1], [61.7, 0, 3.3], torch.device("cpu"), spatial_axes=2
    )
    assert standardised(x).equal(torch.cat([standardised(part) for part in x.split(4)]))
