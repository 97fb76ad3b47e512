"""The KFAC Laplace baseline (Ritter, Botev and Barber 2018), from laplace-torch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.data.loader import Loader
from swag_dist.evaluation.averaging import Members
from swag_dist.evaluation.inference import seed_dropout
from swag_dist.evaluation.methods import Evaluator, Method
from swag_dist.keys import derive_seed
from swag_dist.posterior.layout import FlatWeights, Layout
from swag_dist.user_code import wrap_user_errors


class _Pairs:
    """A split as laplace-torch wants it: (x, y) batches, and a `dataset` with a length."""

    def __init__(self, loader: Loader, batch_size: int) -> None:
        self._loader, self._batch_size = loader, batch_size
        self.dataset = range(loader.examples)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((batch["x"], batch["y"]) for batch in self._loader.in_order(self._batch_size))


def fit_laplace(model: nn.Module, pairs: Any) -> Any:
    """Fit around the model's weights. KFAC covers linear and convolutional layers only."""
    from laplace import Laplace

    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad &= isinstance(module, nn.Linear | nn.Conv2d)
    approximation = Laplace(
        model.eval(), "classification", subset_of_weights="all", hessian_structure="kron"
    )
    approximation.fit(pairs)
    return approximation


def laplace_method(evaluator: Evaluator) -> Method:
    """Draws around the annealed SGD solution, with the prior precision chosen on validation data."""
    bench, world, settings = evaluator.bench, evaluator.world, evaluator.settings
    sgd = evaluator.baseline("sgd")
    model = evaluator.build(bench.config.model)
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    evaluator.trained([sgd] * world.size, model).load(range(world.size))
    evaluator.progress("fitting laplace", 0, 1)
    seed_dropout(derive_seed(settings.seed, "laplace"), bench.device)
    pairs, fitted = _Pairs(bench.loader("train"), settings.batch_size), []

    def fit() -> None:
        with wrap_user_errors("Fitting the Laplace approximation"):
            fitted.append(fit_laplace(model, pairs))

    world.each(fit)
    (approximation,) = fitted
    weights = FlatWeights(model, Layout.of(model))

    def members(prior: float) -> Members:
        def load(indices: range) -> None:
            if world.rank < len(indices):
                approximation.prior_precision = prior
                seed_dropout(
                    derive_seed(settings.seed, "laplace", indices[world.rank]), bench.device
                )
                weights.write(approximation.sample(1)[0].detach())

        return Members(model, settings.num_samples, load)

    def nll(prior: float) -> float:
        averaged = evaluator.average(f"laplace at prior {prior:g}", members(prior), ["validation"])
        rows = evaluator.fit_rows
        losses = bench.task.nll(averaged["validation"][rows], bench.targets("validation")[rows])
        return float(losses.mean().nan_to_num(torch.inf))

    prior = min(bench.config.baselines.laplace_priors, key=nll)
    return Method(
        evaluator.average("laplace", members(prior)), [sgd], fitted={"prior_precision": prior}
    )
