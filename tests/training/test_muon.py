"""Muon against its definition in float64."""

import copy

import torch
from torch import nn

from swag_dist.training.muon import Muon, hidden_matrices, orthogonalised


def test_the_iterations_move_each_singular_value_along_their_polynomial():
    for shape in ((2, 5, 8), (2, 8, 5)):
        matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        values = values / values.norm(dim=1, keepdim=True)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(orthogonalised(matrices), left * values[:, None] @ right)


def test_hidden_matrices_get_muon_s_step_and_all_else_adamw_s():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    theirs, x = copy.deepcopy(ours), torch.randn(16, 2).double()
    for model in (ours, theirs):
        model(x).square().mean().backward()
    direction = orthogonalised(ours[0].weight.grad[None])[0]
    expected = ours[0].weight.detach() * (1 - 0.1 * 0.5) - 0.1 * (8 / 2) ** 0.5 * direction
    Muon(ours.parameters(), 0.1, hidden_matrices(ours), weight_decay=0.5).step()
    torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.5).step()
    torch.testing.assert_close(ours[0].weight, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(list(ours.parameters())[1:], list(theirs.parameters())[1:])
