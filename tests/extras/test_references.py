import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from swag_dist.inference.methods.baselines.laplace import fit_laplace
from tests.support.dense import close, flatten
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, complete, small

pytestmark = pytest.mark.extras


def test_laplace_draws_have_the_inverse_hessian_as_covariance_where_kfac_is_exact():
    torch.manual_seed(0)
    x, y, model = torch.randn(200, 2), torch.randint(3, (200,)), nn.Linear(2, 3, bias=False)
    nn.init.zeros_(model.weight)  # every example then has the same output Hessian
    laplace = fit_laplace(model, DataLoader(TensorDataset(x, y), 64))
    laplace.prior_precision = 20.0
    hessian = torch.autograd.functional.hessian(
        lambda w: nn.functional.cross_entropy(x @ w.view(3, 2).T, y, reduction="sum"),
        flatten(model),
    )
    white = laplace.sample(20_000).detach() @ torch.linalg.cholesky(hessian + 20 * torch.eye(6))
    close(white.T.cov(), torch.eye(6), 0.05)


def test_laplace_runs_as_a_baseline_and_picks_its_prior_on_validation_data(images, tmp_path):
    changes = CNN | {"baselines.methods": ["laplace"], "baselines.laplace_priors": [0.001, 1e6]}
    results = on_ranks(2, complete, small(images, tmp_path, changes))[0]
    assert results["fitted"]["laplace"] == {"prior_precision": 1e6}
    assert results["test"]["laplace"]["nll"] == pytest.approx(
        results["test"]["sgd"]["nll"], abs=0.05
    )
