"""The weights that a run starts from, so that it never ships anything worse."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.predictor import read_predictor
from swag_dist.core.store.run import PREDICTOR_FILE
from swag_dist.core.store.tensors import read_parts
from swag_dist.inference.ensembles.ensemble import Ensemble, TrainedNetworks
from swag_dist.inference.methods.base import JobMethod
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.plugins import MODELS
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.models.pretrained import load_pretrained

_ONLY_NETWORK = (
    "`initial` is the one network that the run started from, so its model uncertainty is 0. The method "
    "`swag` draws from what was trained."
)


class _StartingWeights(Ensemble):
    needs_batchnorm_refresh = False

    def __init__(self, model: nn.Module, settings: ModelConfig, world: Axis) -> None:
        super().__init__(model, 1, world)
        self._settings = settings

    @torch.no_grad()
    def write_weights(self, members: Sequence[int]) -> None:
        if self.local_member(members) is None:
            return
        load_pretrained(self.model, self._settings)
        for name, parameter in self.model.named_parameters():
            if self._settings.weights is None and ".lora_B." in name:  # adapters start as no change
                parameter.zero_()

    def of_fold(self, fold: int) -> Ensemble:
        return self


class Initial(JobMethod):
    """`model.weights`, or a pretrained language model, with a temperature. A new head has nothing to score."""

    name, position = "initial", 5
    cheap_baseline, is_fallback = True, True

    def applies(self) -> bool:
        model = self.config.model
        is_pretrained = model.name in MODELS and MODELS[model.name].is_pretrained
        return bool(model.weights or is_pretrained) and not model.reinitialize

    def fit(self, context: FitContext) -> Fitted:
        network = self._stored(context) or _StartingWeights(
            context.model, self.config.model, context.posterior.world
        )
        fitted = context.tempered(network) if context.has_validation else Fitted(network)
        snapshot, weights = context.posterior.snapshot, context.model.parameters()
        is_small = sum(tensor.numel() for tensor in weights) <= snapshot.layout.size * (
            snapshot.held + 2
        )
        return replace(
            fitted, was_trained=False, is_worth_storing=is_small, caveats=[_ONLY_NETWORK]
        )

    def _stored(self, context: FitContext) -> Ensemble | None:
        """The copy that an earlier evaluation kept, as the file may be gone or have changed."""
        folder = context.run.predictor
        record = (folder / PREDICTOR_FILE).exists() and read_predictor(folder).methods.get(
            self.name
        )
        if not record:
            return None
        state = read_parts(folder, record.ensemble.weights[0])
        return TrainedNetworks(
            context.model, [lambda chain=0: state.copy()], context.posterior.world
        )
