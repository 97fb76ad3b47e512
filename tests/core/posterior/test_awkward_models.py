"""Models as people write them: each is followed rightly, or refused with the cause."""

import pytest
import torch
from torch import nn

from swag_dist import SWAG, Posterior, SwagError, refresh_batchnorm
from tests.support.dense import close, flatten
from tests.support.ranks import on_ranks

X = torch.randn(128, 4, generator=torch.Generator().manual_seed(0)) * 2 + 3


def step(model):
    model.zero_grad()
    model(X).sin().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter -= 0.5 * parameter.grad


def saved(swag, folder):
    swag.save(folder)
    return Posterior.load(folder)


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8))


class PinsItsFirstNorm(Normed):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def without_momentum():
    model = Normed()
    model[1].momentum = 0.0
    return model


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("build", [PinsItsFirstNorm, without_momentum, Normed])
def test_frozen_batchnorm_stays_frozen_and_the_others_are_refreshed(build, validates, tmp_path):
    model = build()
    swag = SWAG(model, 2)
    for _ in range(3):
        model.train()
        if build is Normed:  # frozen by the loop, of which a new model knows nothing
            model[1].eval()
        step(model)
        if validates:
            model.eval()
        swag.collect()
    for posterior in (swag.posterior(), saved(swag, tmp_path)):
        fresh = build().eval()
        posterior.sample_into(fresh, 0)
        refresh_batchnorm(fresh, [X])
        assert fresh[1].running_mean.tolist() == [0] * 8 and not fresh[3].training
        if build is not without_momentum:
            close(fresh[3].running_mean, fresh[2](fresh[1](fresh[0](X))).mean(0), 1e-4)


def test_batchnorm_with_frozen_weights_but_live_statistics_is_refreshed():
    model = Normed()
    model[1].requires_grad_(False)
    swag = SWAG(model, 2)
    for _ in range(3):
        step(model)
        swag.collect()
    swag.posterior().sample_into(model, 0)
    refresh_batchnorm(model, [X])
    close(model[1].running_mean, model[0](X).mean(0), 1e-5)


def test_a_batch_of_one_is_passed_over_wherever_it_comes():
    model = Normed()
    for batches in ([X[:64], X[64:], X[:1]], [X[:1], X]):
        refresh_batchnorm(model, batches)
        close(model[1].running_mean, model[0](X).mean(0), 1e-5)
    with pytest.raises(SwagError, match="batches of one"):
        refresh_batchnorm(model, X.split(1))


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_each_draw_has_spectral_norm_one(norm):
    torch.manual_seed(0)
    model = nn.Sequential(norm(nn.Linear(4, 16)), nn.Tanh(), norm(nn.Linear(16, 16)))
    swag = SWAG(model, 4)
    for _ in range(6):
        step(model)
        swag.collect()
    for draw in range(3):
        swag.posterior().sample_into(model.eval(), draw, scale=50)
        for layer in (model[0], model[2]):
            assert torch.linalg.matrix_norm(layer.weight.detach(), 2) == pytest.approx(1, abs=0.01)


class Caching(nn.Linear):
    """Like adapters that merge into their base weight for evaluation."""

    merged = None

    def train(self, mode=True):
        self.merged = None if mode else self.weight.detach().clone()
        return super().train(mode)


def test_what_a_model_caches_for_evaluation_follows_the_draw():
    model = Caching(4, 2)
    swag = SWAG(model, 2)
    for _ in range(3):
        step(model)
        swag.collect()
    swag.posterior().sample_into(model.eval(), 0)
    assert torch.equal(model.merged, model.weight) and not model.training


def replace(model):
    model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True)


def new_head(model):
    model[1] = nn.Linear(3, 5)


CHANGES = {
    "replaced": replace,
    "widened": lambda model: model.double().float(),
    "frozen": lambda model: model[0].requires_grad_(False),
    "unfrozen": lambda model: model[1].bias.requires_grad_(True),
    "new head": new_head,
    "new layer": lambda model: model.append(nn.PReLU()),
    "reparametrised": lambda model: nn.utils.parametrizations.weight_norm(model[0]),
}


def two_layers():
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    model[1].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_before_the_first_collection_is_followed(change, tmp_path):
    swag, seen = SWAG(model := two_layers(), 2), []
    CHANGES[change](model)
    for _ in range(3):
        step(model)
        swag.collect()
        seen.append(flatten(model))
    close(saved(swag, tmp_path).mean, torch.stack(seen).mean(0))


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed_or_refused_with_nothing_lost(change):
    swag = SWAG(model := two_layers(), 2)

    def weights():
        return torch.cat([p.detach().flatten() for p in list(model.parameters())[:3]])

    swag.collect()
    first = weights()
    CHANGES[change](model)
    step(model)
    if change in ("replaced", "widened", "frozen"):
        swag.collect()
        close(swag.posterior().mean, (first + weights()) / 2)
    else:
        with pytest.raises(SwagError, match="after SWAG began to collect"):
            swag.collect()
        assert swag.count == 1


def test_a_model_on_the_meta_device_is_followed_once_it_is_materialised():
    with torch.device("meta"):
        model = nn.Linear(4, 2)
    swag = SWAG(model, 2)
    with pytest.raises(SwagError, match="meta device"):
        swag.collect()
    model.to_empty(device="cpu").reset_parameters()
    swag.collect()
    swag.collect()
    close(swag.posterior().mean, flatten(model))


class Stateful(nn.Linear):
    def __init__(self, seed):
        super().__init__(4, 2)
        generator = torch.Generator().manual_seed(seed)
        values = torch.rand(3, 3, generator=generator)
        self.extra = {"n": seed, 2: (values, None, b"\xff"), "text": "é" * seed}
        self.register_buffer("coo", values.round().to_sparse())
        self.register_buffer("csr", values.round().to_sparse_csr())
        self.register_buffer("expanded", values[0].expand(2, 3))
        self.register_buffer("conjugate", torch.complex(values, values).conj())
        self.register_buffer("grown", torch.ones(seed, dtype=torch.bool))
        self.register_buffer("late", values.bfloat16() if seed else None)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def restored(folder):
    torch.manual_seed(0)
    swag = SWAG(Stateful(1 + torch.distributed.get_rank()), 2)
    swag.collect()
    swag.collect()
    for posterior in (swag.posterior(), saved(swag, folder)):
        posterior.sample_into(fresh := Stateful(0), 0)
        for (name, a), b in zip(Stateful(1).named_buffers(), fresh.buffers(), strict=True):
            assert a.layout == b.layout and torch.equal(a.to_dense(), b.to_dense()), name
        assert repr(fresh.extra) == repr(Stateful(1).extra)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.long
def test_extra_state_and_unusual_buffers_survive(tmp_path):
    assert on_ranks(2, restored, tmp_path) == [None, None]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_state_that_needs_pickle_is_refused_before_the_training():
    model = nn.Sequential(Stateful(0))
    model[0].extra = {"file": object()}
    with pytest.raises(SwagError, match="extra state of 0 holds a value of type object"):
        SWAG(model)


def test_draws_differ_inside_autocast_as_they_do_outside():
    model, x = nn.Linear(8, 3), torch.randn(5, 8)
    swag = SWAG(model, 4)
    for _ in range(6):
        model.weight.data += torch.randn(3, 8)
        swag.collect()

    def outputs():
        return torch.stack(
            [swag.posterior().sample_into(model, n) or model(x).float() for n in range(4)]
        )

    with torch.autocast("cpu", torch.bfloat16):
        cast = outputs()
    torch.testing.assert_close(cast, outputs(), rtol=0.05, atol=0.2)


def test_a_lazy_model_that_has_not_run_is_refused_in_words():
    swag = SWAG(nn.Linear(4, 3), 2)
    swag.collect()
    swag.collect()
    with pytest.raises(SwagError, match="Run one batch through it"):
        swag.posterior().sample_into(nn.LazyLinear(3), 0)
