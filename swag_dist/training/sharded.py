"""The gradient of one global batch under FSDP2."""

import torch
from torch import Tensor, nn

from swag_dist.config.schema import TrainConfig
from swag_dist.data.batch import Batch
from swag_dist.distributed.mesh import Mesh
from swag_dist.posterior.shards import local
from swag_dist.training.data_parallel import DataParallel, Loss


class ShardedParallel(DataParallel):
    """The model is already sharded over its chain, and FSDP2 averages the gradients there.

    Each accumulated pass is reduced at once, since waiting would keep whole gradients.
    """

    sharded = True

    def __init__(self, model: nn.Module, loss: Loss, settings: TrainConfig, mesh: Mesh) -> None:
        super().__init__(model, loss, settings)
        self._mesh = mesh

    def wrap(self, batch: Batch, seed: int) -> None:
        """There is nothing to wrap it in."""

    def _passes(self, examples: int) -> int:
        """Every pass is a collective, so all ranks make as many as the one with the fewest examples."""
        return min(self._settings.accumulate, self._settings.batch_size // self.replicas.size)

    def backward(self, batch: Batch, seed: int) -> Tensor:
        loss = super().backward(batch, seed)
        if self.replicas.size > self._mesh.replicas.size:  # forked chains share their burn-in
            chains = self._mesh.chains
            for parameter in self._model.parameters():
                if parameter.grad is not None and (own := local(parameter.grad)).numel():
                    torch.div(chains.sum(own), chains.size, out=own)
        return loss
