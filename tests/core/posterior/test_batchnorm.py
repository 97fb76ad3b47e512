import pytest
import torch
from torch import nn

from swag_dist import refresh_batchnorm
from tests.support.dense import close

DATA = torch.randn(23, 3, generator=torch.Generator().manual_seed(0)) * 5 + 11


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        self.drop, self.norm, self.unused = nn.Dropout(0.5), norm(3), nn.BatchNorm1d(3)
        self.unused.running_mean.fill_(7)

    def forward(self, x, shift=0):
        self.autocast = torch.is_autocast_enabled("cpu")
        return self.norm(self.drop(x + shift))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, None), lambda x: {"x": x, "shift": 0}])
def test_statistics_are_weighted_by_batch_size_with_dropout_off(wrap, norm):
    model, parts = Net(norm), DATA.split(10)
    model.norm.running_mean.fill_(float("nan"))
    refresh_batchnorm(model, (wrap(part) for part in parts))  # a loader without a length
    close(model.norm.running_mean, DATA.mean(0))
    close(model.norm.running_var, sum(part.var(0) * len(part) for part in parts) / 23)
    assert model.training and model.drop.training and model.norm.momentum == 0.1
    assert model.unused.running_mean[0] == 7


def test_it_takes_a_forward_function_and_the_run_s_precision():
    model = Net()
    refresh_batchnorm(model, [(DATA, 5)], forward=lambda m, b: m(*b), autocast=torch.bfloat16)
    assert model.autocast
    close(model.norm.running_mean, DATA.mean(0) + 5)


@pytest.mark.parametrize("batches", [[], [DATA, torch.zeros(4, 9)]])
def test_an_empty_or_failing_loader_keeps_the_statistics(batches):
    model = Net()
    model.norm.running_mean.fill_(3)
    with pytest.raises((ValueError, RuntimeError)):
        refresh_batchnorm(model, batches)
    assert model.norm.running_mean.tolist() == [3, 3, 3]
