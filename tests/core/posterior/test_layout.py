import pytest
import torch
from torch import nn

from swag_dist import SWAG, Posterior
from swag_dist.core.posterior.layout import Layout
from tests.support import dense
from tests.support.dense import close, fit, walk


def awkward(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
    )
    model[3].weight = model[2].weight
    model[4].requires_grad_(False)
    model[1].running_mean.normal_()
    model.register_buffer("mask", torch.rand(3) > 0.5)
    return model


def test_tied_frozen_and_channels_last_weights_and_buffers_survive_a_snapshot(tmp_path):
    model = awkward(0).to(memory_format=torch.channels_last)
    iterates = walk(4, 27 + 6 + 16 + 4 + 4)
    fit(model, iterates).save(tmp_path)
    posterior = Posterior.load(tmp_path)
    close(posterior.mean, iterates.mean(0))

    other = awkward(1).to(memory_format=torch.channels_last)
    posterior.sample_into(other, 2)
    assert torch.equal(dense.flatten(other), posterior.sample(2))
    assert other[3].weight is other[2].weight
    assert other[0].weight.is_contiguous(memory_format=torch.channels_last)
    for name in ("4.weight", "1.running_mean", "mask"):
        assert torch.equal(other.state_dict()[name], model.state_dict()[name])


def test_a_compiled_model_loads_into_a_plain_one(tmp_path):
    inner = awkward(0)
    inner[0] = torch.compile(inner[0], backend="eager")
    fit(torch.compile(inner, backend="eager"), walk(3, 57)).save(tmp_path)
    plain = awkward(1)
    Posterior.load(tmp_path).sample_into(plain, 0, scale=0)
    close(dense.flatten(plain), walk(3, 57).mean(0))


def test_a_child_that_is_merely_called_module_keeps_its_name():
    assert list(Layout.of(nn.ModuleDict({"module": nn.Linear(1, 1)})).shapes) == [
        "module.weight",
        "module.bias",
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.Sequential(nn.Linear(2, 4)), r"0\.weight has shape \(4, 2\), not \(3, 2\)"),
        (nn.Sequential(nn.Linear(2, 3, bias=False)), r"no 0\.bias"),
        (nn.Sequential(nn.Linear(2, 3), nn.PReLU()), r"nothing is stored for its 1\.weight"),
    ],
)
def test_a_model_that_does_not_fit_is_named_and_left_alone(other, message):
    posterior = fit(nn.Sequential(nn.Linear(2, 3)), walk(3, 9)).posterior()
    before = dense.flatten(other)
    with pytest.raises(ValueError, match=message):
        posterior.sample_into(other, 0)
    assert torch.equal(before, dense.flatten(other))


def test_patterns_choose_parameters_and_must_match():
    assert list(Layout.of(awkward(0), ["0", "*.bias"]).shapes) == [
        "0.weight",
        "0.bias",
        "1.bias",
        "2.bias",
        "3.bias",
    ]
    with pytest.raises(ValueError, match="'head' matches no trainable parameter"):
        SWAG(awkward(0), parameters=["0", "head"])


def test_segments_describe_a_range_by_parameter():
    layout = Layout({"a": (2, 3), "b": (4,)})
    assert layout.segments(4, 7) == [("a", 4, 2), ("b", 0, 1)]
    assert layout.segments(3, 3) == []
