"""The KFAC Laplace baseline (Ritter, Botev and Barber 2018), from laplace-torch."""

import importlib.util
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.core.posterior.layout import FlatWeights, Layout
from swag_dist.core.posterior.noise import seed_global_generator
from swag_dist.errors import UsageError
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.methods.base import JobMethod, Training
from swag_dist.inference.methods.baselines.sgd import ANNEALED
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.keys import derive_seed
from swag_dist.training.data.module import Split
from swag_dist.training.tasks.base import Task
from swag_dist.user_code import wrap_user_errors

_MOST_WIDENINGS = 3


class _Pairs:
    """A split as laplace-torch wants it: (x, y) batches, and a `dataset` with a length."""

    def __init__(self, split: Split, batch_size: int) -> None:
        self._split, self._batch_size = split, batch_size
        self.dataset = range(split.examples)

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((batch["x"], batch["y"]) for batch in self._split.batches(0, len(self.dataset)))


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


class LaplaceDraws(Ensemble):
    """Seeded draws from a fitted approximation, at one prior precision."""

    def __init__(self, context: FitContext, model: nn.Module, approximation: Any, prior: float):
        super().__init__(model, context.settings.num_samples, context.world)
        self._approximation, self._prior, self._seed = approximation, prior, context.settings.seed
        self._weights = FlatWeights(model, Layout.of(model))

    def write_weights(self, members: Sequence[int]) -> None:
        if (member := self.local_member(members)) is not None:
            self._approximation.prior_precision = self._prior
            seed_global_generator(derive_seed(self._seed, "laplace", member), self._weights.device)
            with wrap_user_errors("Drawing from the Laplace approximation"):
                self._weights.write(self._approximation.sample(1)[0].detach())


class Laplace(JobMethod):
    """Draws around the annealed SGD solution, with the prior precision chosen on validation data."""

    name, position, predicts, also_runs = "laplace", 140, False, ("sgd",)

    def trainings(self) -> list[Training]:
        return [ANNEALED.tuned(self.config, "sgd")]

    def check(self, task: Task, has_validation: bool) -> None:
        if self.config.scaling.sharding != "none":
            raise UsageError("The laplace baseline needs the whole model, so it can't be sharded.")
        if self.config.folds:
            raise UsageError(
                "The laplace baseline can't predict out of fold. Set swag.mode=independent."
            )
        if importlib.util.find_spec("laplace") is None:
            raise UsageError(
                "The laplace baseline needs laplace-torch: install the extra `laplace`."
            )
        has_one_input = task.spec.mean or (self.config.data.is_function and task.spec.input_shape)
        if task.spec.classes is None or not has_one_input or not has_validation:
            raise UsageError(
                "The laplace baseline needs classes, one input tensor and validation data."
            )

    def fit(self, context: FitContext) -> Fitted:
        model = self.job(context).build_model(self.config.model)
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        network = self.networks(context, model)
        network.load([0] * context.world.size, refresh=None)
        context.announce("fitting laplace")
        seed_global_generator(
            derive_seed(context.settings.seed, "laplace"), self.job(context).data.device
        )
        pairs, draws = (
            _Pairs(self.job(context).data.ordered("train"), context.settings.batch_size),
            {},
        )

        approximations = []

        def fit_on_this_rank() -> None:
            with wrap_user_errors("Fitting the Laplace approximation"):
                approximations.append(fit_laplace(model, pairs))

        @cache
        def nll(prior: float) -> float:
            context.announce(f"evaluating laplace at prior {prior:g}")
            draws[prior] = LaplaceDraws(context, model, approximations[0], prior)
            losses = context.task.nll(*context.splits.fitting_examples(draws[prior]))
            return float(losses.mean().nan_to_num(torch.inf))

        context.world.each(fit_on_this_rank)
        prior = context.agree(min(self.config.baselines.laplace_priors, key=nll))
        for _ in range(
            _MOST_WIDENINGS if len(draws) > 1 else 0
        ):  # while an end of the list is best
            if prior in (min(draws), max(draws)):
                further = prior * (10 if prior == max(draws) else 0.1)
                prior = context.agree(min([prior, further], key=nll))
        return Fitted(draws[prior], chosen={"prior_precision": prior})
