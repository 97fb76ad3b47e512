import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from swag_dist.core.posterior import noise
from swag_dist.library.posterior import Posterior
from swag_dist.library.swag import SWAG
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk


@pytest.mark.parametrize(
    ("count", "rank", "scale"), [(12, None, 0.5), (3, None, 0.5), (12, 2, 2.0), (12, 0, 1.0)]
)
def test_the_covariance_of_many_draws_is_the_dense_one_across_tensors(count, rank, scale):
    iterates = walk(count, 7)
    posterior = fit(Bag((2, 2), (3,)), iterates, 5).posterior()
    mean, _, covariance = dense.gaussian([iterates], 5 if rank is None else rank)
    draws = posterior.sample_many(range(6000), scale=scale, rank=rank).double()
    whiten = torch.linalg.inv(torch.linalg.cholesky(scale * covariance))
    white = (draws - mean) @ whiten.T
    assert white.mean(0).abs().max() < 0.05
    assert (white.T.cov() - torch.eye(7)).abs().max() < 0.06


def test_single_batched_and_in_place_draws_agree():
    model = Bag((70_001,), (9, 10_000))
    posterior = fit(model, walk(6, 160_001), 4).posterior()
    many = posterior.sample_many(range(11), seed=3)
    close(posterior.sample(9, seed=3), many[9])
    posterior.sample_into(model, 9, seed=3)
    assert torch.equal(dense.flatten(model), posterior.sample(9, seed=3))
    assert not torch.equal(many[9], posterior.sample(9, seed=4))
    assert torch.equal(posterior.sample(5, scale=0), posterior.mean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_draws_are_written_to_a_given_tensor(dtype):
    posterior = fit(Bag((6,)), walk(4, 6)).posterior()
    out = torch.empty(6, 2, dtype=dtype).T
    assert posterior.sample_many([3, 1], out=out) is out
    assert torch.equal(out, posterior.sample_many([3, 1]).to(dtype))
    for wrong in (out[:1], out.long()):
        with pytest.raises(ValueError, match=r"floats in shape \(2, 6\)"):
            posterior.sample_many([3, 1], out=wrong)


def test_rank_k_draws_are_those_of_a_run_that_kept_k_columns():
    iterates = walk(12, 6)
    wide, narrow = (fit(Bag((6,)), iterates, k).posterior() for k in (10, 3))
    assert torch.equal(wide.sample(4, rank=3), narrow.sample(4))


def test_draws_ignore_the_global_generator_and_autocast():
    posterior = fit(Bag((6,)), walk(4, 6)).posterior()
    state = torch.get_rng_state()
    plain = posterior.sample_many([0, 1])
    assert torch.equal(state, torch.get_rng_state())
    with torch.autocast("cpu"):
        assert torch.equal(plain, posterior.sample_many([0, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rank": 1}, "at least 2"), ({"rank": 5}, "only 4 columns"), ({"scale": -1}, "scale")],
)
def test_impossible_draws_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(Bag((6,)), walk(4, 6)).posterior().sample(0, **options)


def test_noise_is_splitmix64_through_the_inverse_normal_distribution():
    state, halves = 1234567, []
    for _ in range(4):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        z ^= z >> 31
        halves += [z % 2**32, z >> 32]
    expected = stats.norm.ppf([(half / 2**32 + 0.5) % 1 for half in halves])
    close(noise.normal(1234567, 0, 8), torch.from_numpy(expected), 1e-5)


def test_the_gpu_mixer_gives_the_cpu_mixer_s_bits():
    words = torch.randint(-(2**63), 2**63 - 1, (999,), generator=torch.Generator().manual_seed(0))
    other = words.clone()
    noise.mix_numpy(words, torch.empty_like(words))
    noise.mix_torch(other, torch.empty_like(words))
    assert torch.equal(words, other)


@given(st.integers(0, 2**63 - 1), st.integers(0, 99), st.integers(0, 99))
def test_noise_does_not_depend_on_where_the_vector_is_cut(key, start, length):
    close(noise.normal(key, start, start + length), noise.normal(key, 0, 200)[start:][:length])


def test_noise_is_normal_and_uncorrelated_within_and_between_draws():
    n = 1_000_000
    a, b = (noise.normal(noise.diagonal_key(0, draw), 0, n) for draw in (0, 1))
    assert stats.kstest(a.numpy(), "norm").pvalue > 0.001
    for product in (
        a * b,
        a[1:] * a[:-1],
        a[2:] * a[:-2],
        (a[1:] ** 2 - 1) * (a[:-1] ** 2 - 1) / 2,
    ):
        assert abs(product.mean()) < 4 / math.sqrt(n)


def test_draws_are_exact_where_the_user_has_let_matrix_products_be_rounded():
    posterior = fit(Bag((4096,)), 100 * walk(20, 4096)).posterior()
    expected = posterior.sample_many(range(8))
    torch.set_float32_matmul_precision("medium")
    try:
        close(posterior.sample_many(range(8)), expected, 1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_frozen_weight_is_written_again_only_if_something_has_changed_it(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(40, 40).requires_grad_(False), torch.nn.Linear(40, 2)
    )
    swag, frozen, stored = SWAG(model, 2), model[0].weight, model[0].weight.clone()
    for _ in range(2):
        swag.collect()
    swag.save(tmp_path)
    (posterior := Posterior.load(tmp_path)).sample_into(model, 0)
    version = frozen._version
    posterior.sample_into(model, 1)
    assert frozen._version == version
    for change in (
        lambda: frozen[3, 7].add_(1),
        lambda: frozen.data.mul_(2),
        lambda: model.half().float(),
    ):
        change()
        posterior.sample_into(model, 2)
        assert torch.equal(model[0].weight, stored)
