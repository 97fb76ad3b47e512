"""`train.accumulate=auto`, with a model that runs out of memory above some batch size."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from swag_dist.core.posterior.state import model_state
from swag_dist.core.store.documents import read_json
from swag_dist.errors import SmallerPassesError, SwagError
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from tests.support.ranks import on_ranks
from tests.support.runs import complete, small, trainer


class Hungry(nn.Sequential):
    """On the last rank, a training pass takes at most `most` examples, from its pass number `after` on."""

    def __init__(self, most, after=0):
        super().__init__(nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.most, self.after, self.sizes = most, after, []

    def forward(self, x):
        output = super().forward(x) if len(x) > 1 or not self.training else None
        if self.training and torch.is_grad_enabled():
            self.sizes.append(len(x))
            is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
            if is_last and len(x) > self.most and len(self.sizes) > self.after:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return output


def hungry(images, storage, accumulate="auto", **arguments):
    model = {"name": f"{__name__}:Hungry", "args": arguments}
    return small(images, storage, {"model": model, "train.accumulate": accumulate})


def trained(config):
    training = trainer(config)
    training.run()
    return training.model.sizes[-4:], model_state(training.model)


def test_all_ranks_take_the_split_that_one_needs_and_train_as_if_it_had_been_set(images, tmp_path):
    found = on_ranks(2, trained, hungry(images, tmp_path / "a", most=5))
    given = on_ranks(2, trained, hungry(images, tmp_path / "b", 4, most=5))
    assert [sizes for sizes, _ in found] == [[4] * 4] * 2
    torch.testing.assert_close(found[0][1], given[0][1], rtol=0, atol=0)


def test_a_later_step_that_does_not_fit_starts_again_from_the_checkpoint(images, tmp_path):
    config = hungry(images, tmp_path, most=16, after=20)
    assert complete(config)["test"]["swag"]["nll"] > 0
    run = folder_of(config)
    assert read_json(run.accumulation) == {"examples": 16}
    assert "2 passes of up to 16 examples" in run.log(0).read_bytes().decode()
    assert [row["epoch"] for row in read_json(run.history)] == [1, 2, 3, 4]


def test_the_split_that_was_found_holds_for_another_number_of_replicas(images, tmp_path):
    config = hungry(images, tmp_path, most=8, after=20)
    for _ in range(2):
        with pytest.raises(SmallerPassesError):
            trainer(config).run()
    assert [sizes for sizes, _ in on_ranks(2, trained, config)] == [[8] * 4] * 2


def test_one_example_that_does_not_fit_is_said_so(images, tmp_path):
    with pytest.raises(SwagError, match="Not even one example"):
        trainer(hungry(images, tmp_path, most=0)).run()


def test_without_auto_the_message_names_it_and_the_run_resumes_with_it(images, tmp_path):
    config = hungry(images, tmp_path, 1, most=16, after=20)
    with pytest.raises(SwagError, match=r"(?s)ran out of memory.*train\.accumulate=auto"):
        complete(config)
    assert complete(change(config, {"train.accumulate": "auto"}))["test"]["swag"]["nll"] > 0
