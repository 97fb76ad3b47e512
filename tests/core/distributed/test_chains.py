import pytest
import torch
from torch.distributions import MultivariateNormal

from swag_dist import SWAG, Posterior, SwagError
from swag_dist.core.distributed import aggregator
from tests.support import dense
from tests.support.dense import Bag, close, walk
from tests.support.ranks import on_ranks

RANK = 4


def iterates_of(counts, size):
    return [walk(count, size, seed) + 0.3 * seed for seed, count in enumerate(counts)]


def collect(counts, size, **options):
    model = Bag((size - 1,), (1,))
    swag = SWAG(model, RANK, chains=len(counts), **options)
    for iterate in iterates_of(counts, size)[swag.mesh.chain]:
        dense.assign(model, iterate)
        swag.collect()
    return swag


def pool(counts, size, folder):
    aggregator._CPU_EXCHANGE = 60  # several rounds, the last one short
    swag = collect(counts, size)
    before = [v.read(*swag.aggregator.span).clone() for v in swag.aggregator.state().vectors]
    pooled = swag.aggregator.all_reduce()
    blocks = [block for _, block in swag.aggregator.factor_blocks()]
    assert max(block.numel() for block in blocks) <= 60
    for vector, old in zip(swag.aggregator.state().vectors, before, strict=True):
        assert torch.equal(vector.read(*swag.aggregator.span), old)
    swag.save(folder)
    return pooled, torch.cat(blocks, 1), swag.posterior().sample(1)


@pytest.mark.parametrize(
    ("counts", "size"),
    [([7], 53), ([6, 6], 53), ([9, 3], 53), ([5] * 4, 53), ([8, 3, 1, 0], 53), ([3, 4], 3)],
)
def test_pooling_on_four_ranks_matches_dense_float64(tmp_path, counts, size):
    results = sorted(
        on_ranks(4, pool, counts, size, tmp_path), key=lambda r: (r[0].start, r[0].stop)
    )
    chains = [chain for chain in iterates_of(counts, size) if len(chain)]
    mean, variance, covariance = dense.gaussian(chains, RANK)
    shares = [pooled for pooled, _, _ in results]
    factor = torch.cat([block for _, block, _ in results], 1)
    close(torch.cat([share.mean for share in shares]), mean)
    close(torch.cat([share.variance for share in shares]), variance)
    close(torch.diag(variance) + factor.T @ factor, covariance)
    within = sum(len(c) * c.double().var(0, correction=0) for c in chains).mean() / sum(counts)
    for share in shares:
        assert share.count == sum(counts) and share.stop - share.start <= size // 4 + 1
        close(share.summary.gram, factor @ factor.T)
        close(share.summary.whitened_gram, factor / variance @ factor.T, 1e-4)
        assert share.summary.variance_within == pytest.approx(float(within), rel=1e-5)
        assert share.summary.variance_between == pytest.approx(
            float(variance.mean() - within), abs=1e-6
        )
    top = min(size, len(factor))
    low_rank = torch.linalg.eigvalsh(covariance - torch.diag(variance)).flip(0)
    close(shares[0].summary.spectrum[:top], low_rank[:top], 1e-5)

    stored = Posterior.load(tmp_path, pool=True)
    close(dense.covariance_of(stored), covariance)
    draw = stored.sample(1)
    close(results[3][2], draw)
    close(stored.log_prob(draw), MultivariateNormal(mean, covariance / 2).log_prob(draw), 1e-4)
    close(Posterior.load(tmp_path, chain=0).deviations, dense.deviations(chains[0], RANK))


def test_pooled_draws_have_the_pooled_covariance(tmp_path):
    on_ranks(2, pool, [7, 3], 5, tmp_path)
    mean, _, covariance = dense.gaussian(iterates_of([7, 3], 5), RANK)
    draws = Posterior.load(tmp_path).sample_many(range(6000), scale=1).double()
    white = (draws - mean) @ torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    assert (white.T.cov() - torch.eye(5)).abs().max() < 0.06


def refuse(folder):
    swag = collect([3, 3], 5, independent=True)
    for action in (swag.aggregator.all_reduce, lambda: swag.posterior(pool=True)):
        with pytest.raises(SwagError, match="own initialisation"):
            action()
    with pytest.raises(SwagError, match="2 workers can't form 3 chains"):
        SWAG(Bag((2,)), chains=3)
    swag.save(folder)


def test_independent_chains_are_never_pooled(tmp_path):
    on_ranks(2, refuse, tmp_path)
    close(Posterior.load(tmp_path).mean, iterates_of([3, 3], 5)[0].mean(0))
    close(Posterior.load(tmp_path, chain=1).mean, iterates_of([3, 3], 5)[1].mean(0))
    with pytest.raises(SwagError, match="own initialisation"):
        Posterior.load(tmp_path, pool=True)
    with pytest.raises(SwagError, match="that of chains may not"):
        SWAG(Bag((4,), (1,)), RANK).load(tmp_path)


def quadratic(repeats, steps):
    """SGD on ½ θᵀHθ with unit gradient noise, whose stationary covariance is η (2H − ηH²)⁻¹."""
    basis = torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0))).Q
    hessian, rate = basis @ torch.diag(torch.tensor([0.5, 1, 2, 3])) @ basis.T, 0.3
    truth = rate * torch.linalg.inv(2 * hessian - rate * hessian @ hessian)
    errors = []
    for repeat in range(repeats):
        model = Bag((4,))
        swag, theta = SWAG(model, steps, chains=4), model.items[0].data
        noise = torch.Generator().manual_seed(100 * repeat + swag.mesh.chain)
        for step in range(-10, steps):
            for _ in range(5):
                theta -= rate * (hessian @ theta.cpu() + torch.randn(4, generator=noise)).to(theta)
            if step >= 0:
                swag.collect()
        row = []
        for posterior in (swag.posterior(), swag.posterior(chain=0)):
            variance = posterior.variance.cpu()
            low_rank = dense.covariance_of(posterior).cpu() - torch.diag(variance)
            row += [(low_rank - truth).norm() / truth.norm()]
            row += [(variance - truth.diag()).norm() / truth.diag().norm()]
        errors.append(torch.tensor(row))
    return torch.stack(errors).mean(0).tolist()


@pytest.mark.long
def test_four_chains_recover_sgd_s_stationary_covariance_better_than_one():
    four, four_diagonal, one, one_diagonal = on_ranks(4, quadratic, 6, 150)[0]
    print(f"relative error of the covariance: {four:.3f} with 4 chains, {one:.3f} with 1")
    assert four < 0.12 and four_diagonal < 0.1
    assert four < 0.7 * one and four_diagonal < 0.7 * one_diagonal
