"""The gradient of one global batch, shared among replicas by DDP or FSDP2 and split by accumulation."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.noise import seed_global_generator
from swag_dist.core.posterior.shards import local
from swag_dist.core.posterior.state import is_writable, load_tensors, model_state
from swag_dist.core.posterior.vector import share
from swag_dist.training.accumulation import Accumulation
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.data.batch import Batch, batch_length, copy_batch, select_rows

# Runs the model, and returns the batch's mean loss, or its terms by name.
Loss = Callable[[nn.Module, Batch], Tensor | Mapping[str, Tensor]]
_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Larger gradients are bound by the bandwidth, and gain from overlapping the backward pass.
_SWAPPED_BYTES = 8 << 20


def channels_last(tensor: Tensor) -> Tensor:
    """A batch of images or a convolution's weight in that memory format. Others are left alone."""
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _swap_gradients(pair: Axis, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket over two replicas in one exchange, to the same bits as DDP does.

    gloo's ring waits for several messages in turn, which is half of a small network's step.
    """
    half, sizes = bucket.buffer().div_(2), [len(bucket.buffer())] * 2
    sizes[pair.rank] = 0
    averaged = torch.futures.Future[Tensor]()
    averaged.set_result(half.add_(pair.all_to_all(half, sizes, sizes)))
    return averaged


class DataParallel:
    """A model and the replicas that train it together. Call every method on every replica."""

    sharded = False

    def __init__(self, model: nn.Module, loss: Loss, settings: TrainConfig) -> None:
        self._model, self._loss, self._settings = model, loss, settings
        self.accumulation = Accumulation(settings)
        self._device = next(model.parameters()).device
        self._wrapped = self._called = model  # perhaps in DDP, and that perhaps compiled
        self.replicas = Axis()
        self.terms: dict[str, Tensor] = {}  # of the last loss, if it named any
        self.seed_step: Callable[[int, torch.device], None] = seed_global_generator

    def regroup(self, replicas: Axis) -> None:
        """Leave the present replicas for these. With more than one, call `wrap` next."""
        self.share_buffers()
        self.replicas = replicas
        for layer in self._model.modules():
            if isinstance(layer, nn.SyncBatchNorm):  # by default it spans all chains
                layer.process_group = replicas.group
        self._use(self._model.train())  # which also drops the former DDP's hooks

    def _use(self, wrapped: nn.Module) -> None:
        self._wrapped = self._called = wrapped
        if self._settings.compile:
            self._called = cast(nn.Module, torch.compile(wrapped))

    def wrap(self, batch: Batch, seed: int) -> None:
        """Put the model in DDP. It is tried on `batch`, which changes nothing."""
        has_unused = any(self.replicas.all_gather_object(self.try_alone(batch, seed)))
        # DDP broadcasts buffers before each step. BatchNorm doesn't read its own in training, so `share_buffers`
        # is soon enough for those.
        layers = [
            layer for layer in self._model.modules() if type(layer) in _BATCHNORM and layer.training
        ]
        statistics = {id(buffer) for layer in layers for buffer in layer.buffers()}
        unsent = [
            name
            for name, buffer in self._model.named_buffers()
            if id(buffer) in statistics or not is_writable(buffer)
        ]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self._model, unsent)
        parallel = DistributedDataParallel(
            self._model,
            process_group=self.replicas.group,
            find_unused_parameters=has_unused or self._settings.find_unused_parameters,
            gradient_as_bucket_view=True,
        )
        trained = sum(p.nbytes for p in self._model.parameters() if p.requires_grad)
        if self._device.type == "cpu" and self.replicas.size == 2 and trained < _SWAPPED_BYTES:
            parallel.register_comm_hook(self.replicas, _swap_gradients)
        self._use(parallel)
        # DDP regroups its buckets after its first step, which changes the order of the sums. A
        # resumed run would otherwise round differently from an unbroken one.
        self._warm_up(batch, seed)

    def try_alone(self, batch: Batch, seed: int) -> bool:
        """Warm up without DDP and uncompiled, so that any error is plainly the model's own."""
        called, self._called = self._called, self._model
        try:
            return self._warm_up(batch, seed)
        finally:
            self._called = called

    @property
    def can_try_alone(self) -> bool:
        """Whether `try_alone` makes no collective, so that it may fail on some ranks only."""
        return not self.sharded and not any(
            isinstance(layer, nn.SyncBatchNorm) for layer in self._model.modules()
        )

    def _warm_up(self, batch: Batch, seed: int) -> bool:
        """Take a step and undo it. Return whether any parameter had no gradient."""
        model, state = self._model, model_state(self._model)
        before = {name: t.clone() for name, t in state.items() if not isinstance(t, nn.Parameter)}
        buffers = [(buffer, buffer.clone()) for buffer in filter(is_writable, model.buffers())]
        try:
            self.backward(copy_batch(batch), seed)
            return any(p.requires_grad and p.grad is None for p in model.parameters())
        finally:
            model.zero_grad()
            for buffer, value in buffers:
                buffer.copy_(value)
            load_tensors(model, before)

    def _passes(self, examples: int) -> int:
        return min(self.accumulation.passes(self.replicas.size), examples)

    def backward(self, batch: Batch, seed: int) -> Tensor:
        """Backpropagate this replica's part of the global batch, and return its loss.

        The mean of that over the replicas is the global batch's mean loss.
        """
        self.seed_step(seed, self._device)
        model, size, losses = self._wrapped, batch_length(batch), []
        parts, self.terms = self._passes(size), {}
        for index in range(parts):
            start, stop = share(0, size, index, parts)
            part = batch if parts == 1 else select_rows(batch, slice(start, stop))
            if self._settings.channels_last and isinstance(part.get("x"), Tensor):
                part = part | {"x": channels_last(part["x"])}
            defers_sync = isinstance(model, DistributedDataParallel) and index < parts - 1
            with model.no_sync() if defers_sync else nullcontext():  # type: ignore[operator]
                # DDP takes the plain mean over ranks, whose parts may differ in size.
                weight = (stop - start) * self.replicas.size / self._settings.batch_size
                loss = self._total(self._loss(self._called, part), weight)
                if self.sharded or isinstance(model, DistributedDataParallel):
                    self.reduce(loss)
                else:
                    loss.backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _total(self, loss: Tensor | Mapping[str, Tensor], weight: float) -> Tensor:
        """Add up and weigh a pass's loss, and note its named terms."""
        if not isinstance(loss, Tensor):
            for name, term in loss.items():
                self.terms[name] = self.terms.get(name, 0) + weight * term.detach()
            loss = functools.reduce(torch.add, loss.values())
        return loss if weight == 1 else loss * weight

    def reduce(self, loss: Tensor) -> None:
        """The backward pass of several replicas. A stack that ends in here is waiting for the others."""
        loss.backward()

    def share_buffers(self) -> None:
        """Give every replica the first one's buffers, such as its BatchNorm statistics."""
        for buffer in filter(is_writable, self._model.buffers()):
            self.replicas.broadcast(buffer, 0)


class ShardedParallel(DataParallel):
    """`DataParallel` for a model that is already sharded over its chain, where FSDP2 averages the gradients.

    Each accumulated pass is reduced at once, since waiting would keep whole gradients.
    """

    sharded = True

    def __init__(self, model: nn.Module, loss: Loss, settings: TrainConfig, mesh: Mesh) -> None:
        super().__init__(model, loss, settings)
        self._mesh = mesh

    def wrap(self, batch: Batch, seed: int) -> None:
        """Do nothing, as a sharded model needs no wrapper."""

    def _passes(self, examples: int) -> int:
        """Every pass is a collective, so all ranks make as many as the one with the fewest examples."""
        return super()._passes(self._settings.batch_size // self.replicas.size)

    def backward(self, batch: Batch, seed: int) -> Tensor:
        loss = super().backward(batch, seed)
        if self.replicas.size > self._mesh.replicas.size:  # forked chains share their burn-in
            chains = self._mesh.chains
            for parameter in self._model.parameters():
                if parameter.grad is not None and (gradient := local(parameter.grad)).numel():
                    torch.div(chains.sum(gradient), chains.size, out=gradient)
        return loss


class StackedChains(DataParallel):
    """The chains of one process as one batched network, since a small one's time goes to its calls.

    `meet` gives every chain's offer, once all have made one. The first chain then works for all.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, settings: TrainConfig, meet: Callable[[Any], list[Any]]
    ) -> None:
        super().__init__(model, loss, settings)
        self._meet, self._weights = meet, dict(model.named_parameters())
        self._own_loss = torch.zeros(())

    def backward(self, batch: Batch, seed: int) -> Tensor:
        chains, batches = zip(*self._meet((self, batch)), strict=True)
        if self is chains[0]:
            seed_global_generator(seed, self._device)
            weights = {
                name: torch.stack([chain._weights[name] for chain in chains])
                for name in self._weights
            }
            stacked = {name: torch.stack([batch[name] for batch in batches]) for name in batch}
            losses = torch.vmap(self._loss_with, randomness="different")(weights, stacked)
            losses.sum().backward()
            for member, loss in zip(chains, losses.detach(), strict=True):
                member._own_loss = loss
        return self._own_loss

    def _loss_with(self, weights: dict[str, Tensor], batch: Batch) -> Tensor:
        network = partial(torch.func.functional_call, self._model, weights, tie_weights=False)
        return cast(Tensor, self._loss(cast(nn.Module, network), batch))
