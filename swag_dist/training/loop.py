"""DDP training that collects SWAG's iterates.

A step depends only on the weights, the optimiser's state and its own index: data order, dropout
and the learning rate are all keyed by it. That is why a resumed run ends as an unbroken one does.
"""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from swag_dist.config.schedule import Schedule
from swag_dist.config.schema import Config
from swag_dist.data.index import fingerprint
from swag_dist.data.preprocess import Batch
from swag_dist.distributed.aggregator import ShardedMomentAggregator
from swag_dist.distributed.mesh import Mesh
from swag_dist.errors import DivergedError, UsageError
from swag_dist.evaluation.diagnostics import diagnose
from swag_dist.evaluation.inference import Workbench, seed_dropout
from swag_dist.keys import derive_seed
from swag_dist.models.build import build_model, initial_seed, load_pretrained
from swag_dist.posterior.derived import replacing_weights
from swag_dist.posterior.state import is_writable, load_tensors, model_state
from swag_dist.posterior.vector import share
from swag_dist.store import checkpoint as stored
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.optimizers import SGLD, build_optimizer, load_optimizer, optimizer_tensors
from swag_dist.training.reporter import Reporter

_LOOK_EVERY = 50  # steps between looks at the loss, each of which makes the host wait for a GPU


class Trainer:
    """Create it and call `run` on every rank of the mesh.

    Without `collects` it trains a plain network. `burn_in` is a folder through which runs with
    the same burn-in share it.
    """

    def __init__(
        self,
        config: Config,
        bench: Workbench,
        mesh: Mesh,
        run: RunFolder,
        reporter: Reporter,
        *,
        stage: str = "training",
        collects: bool = True,
        burn_in: Location | None = None,
    ) -> None:
        self.config, self.bench, self.mesh, self.folder = config, bench, mesh, run
        self.reporter, self.stage, self.collects, self.burn_in = reporter, stage, collects, burn_in
        self.loader = bench.loader("train")
        self.schedule = Schedule.of(config, self.loader.examples)
        seed = initial_seed(config, mesh.chain)
        self.model = build_model(config.model, bench.task, seed)
        load_pretrained(self.model, config.model)
        self.model.to(bench.device, torch.float32)
        self.optimizer = build_optimizer(self.model, config.train, self.loader.examples)
        self.aggregator = ShardedMomentAggregator(
            self.model,
            config.swag.max_rank if collects else 0,
            mesh=mesh,
            parameters=config.swag.parameters,
            independent=config.independent,
            offload=config.swag.offload,
        )
        self.checkpoints = Checkpointer(run, self.aggregator, config.checkpoint, reporter)
        self.step, self.seconds = 0, 0.0
        self.history: list[dict[str, float]] = []
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=bench.device)
        self.team, self.stream = mesh.replicas, mesh.chain  # who shares a batch, and its data order
        self.wrapped: nn.Module | None = None

    def run(self) -> bool:
        """Train to the end and return True, or to the checkpoint after a request to stop."""
        self._resume()
        schedule, every = self.schedule, self.config.checkpoint.every_steps
        self._clock = time.perf_counter()
        while self.step < schedule.steps and not self.checkpoints.stop_requested:
            if self.wrapped is None or self.step == schedule.burn_in:
                self._arrange()
            for batch in self._batches():
                self._train_step(batch)
                if self.collects and schedule.collects(self.step):
                    self.aggregator.collect()
                self.reporter.progress(self.stage, self.step, schedule.steps)
                if self.step % _LOOK_EVERY == 0:
                    self._mean_loss_sum()
                    self.checkpoints.finish_if_written()
                if every and self.step % every == 0 and self.step % schedule.epoch_steps:
                    self._checkpoint()
            self._end_epoch()
        self.checkpoints.finish()
        over = self.step == schedule.steps
        if (
            over and self.collects and self.checkpoints.last["diagnostics"] is None
        ):  # a sweep's winner
            self._checkpoint()
            self.checkpoints.finish()
        return over

    def _resume(self) -> None:
        if self.burn_in is not None:
            self.mesh.world.first(self._import_burn_in)
        state = self.checkpoints.restore()
        if state is None:
            return
        last = self.checkpoints.last
        if last["data"] != fingerprint(self.bench.dataset):
            raise UsageError(
                f"The training data has changed since {self.folder.root} was started. "
                "Restore it, or set another run.name."
            )
        self.bench.load(self.model, state["model"], str(self.folder.checkpoints))
        load_optimizer(self.model, self.optimizer, state["optimizer"])
        self.step, self.seconds, self.history = last["step"], last["seconds"], list(last["history"])
        self.loss_sum.fill_(last["loss_sum"])
        self.checkpoints.republish()

    def _import_burn_in(self) -> None:
        own, shared = self.folder.checkpoints, self.burn_in
        if shared and stored.newest_first(shared) and not stored.newest_first(own):
            checkpoint = stored.read_last(shared)
            checkpoint["steps"] = self.schedule.steps
            stored.copy_states(checkpoint, shared, own)

    def _arrange(self) -> None:
        """Form the teams: all ranks until forked chains split, and each chain's replicas after."""
        mesh, collecting = self.mesh, self.step >= self.schedule.burn_in
        if self.wrapped is not None:
            self._share_buffers()
        together = not collecting and not self.config.independent
        self.team, self.stream = (mesh.world, 0) if together else (mesh.replicas, mesh.chain)
        if collecting and self.collects:  # the posterior is conditional on the other weights
            for tensor in self.aggregator.weights.rest().values():
                tensor.requires_grad_(False)
        for layer in self.model.modules():
            if isinstance(layer, nn.SyncBatchNorm):  # by default it spans all chains
                layer.process_group = self.team.group
        self.wrapped = self.model.train()  # which also drops the former DDP's hooks
        unused = self._rehearse() if self.team.size > 1 else False
        if self.team.size > 1:
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                self.model, [name for name, b in self.model.named_buffers() if not is_writable(b)]
            )
            self.wrapped = nn.parallel.DistributedDataParallel(
                self.model,
                process_group=self.team.group,
                find_unused_parameters=unused or self.config.train.find_unused_parameters,
                gradient_as_bucket_view=True,
            )
            # DDP regroups its buckets after its first step, which changes the order of the sums.
            self._rehearse()

    def _rehearse(self) -> bool:
        """Take a step that changes nothing; return whether any parameter had no gradient."""
        state = model_state(self.model)
        before = {name: t.clone() for name, t in state.items() if not isinstance(t, nn.Parameter)}
        buffers = [(buffer, buffer.clone()) for buffer in filter(is_writable, self.model.buffers())]
        self._gradients(next(self._batches()))
        unused = any(p.requires_grad and p.grad is None for p in self.model.parameters())
        self.model.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)
        load_tensors(self.model, before)
        return any(self.team.gather(unused))

    def _batches(self) -> Iterator[Batch]:
        epoch, done = divmod(self.step, self.schedule.epoch_steps)
        key = derive_seed(self.config.run.seed, "epoch", self.stream, epoch)
        size = self.config.train.batch_size
        return self.loader.epoch(key, size, self.team.rank, self.team.size, done)

    def _gradients(self, batch: Batch) -> Tensor:
        """Backpropagate this rank's part of the global batch; return its part of the mean loss."""
        model, task, train = self.wrapped, self.bench.task, self.config.train
        assert model is not None
        seed = derive_seed(self.config.run.seed, "dropout", self.stream, self.team.rank, self.step)
        seed_dropout(seed, self.bench.device)
        size, losses = len(batch["y"]), []
        parts = min(train.accumulate, size)
        for index in range(parts):
            start, stop = share(0, size, index, parts)
            part = batch if parts == 1 else {name: v[start:stop] for name, v in batch.items()}
            waits = isinstance(model, nn.parallel.DistributedDataParallel) and index < parts - 1
            with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self.bench.autocast():
                    output = task.forward(model, part)
                # DDP takes the plain mean over ranks, whose parts may differ in size.
                weight = (stop - start) * self.team.size / train.batch_size
                loss = task.loss(output, part)
                loss = loss if weight == 1 else loss * weight
                loss.backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _train_step(self, batch: Batch) -> None:
        self.optimizer.param_groups[0]["lr"] = self.schedule.rate(self.step)
        self.loss_sum += self._gradients(batch)
        if clip := self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], clip)
        if isinstance(self.optimizer, SGLD):
            self.optimizer.noise.manual_seed(
                derive_seed(self.config.run.seed, self.stream, self.step)
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def _check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss diverged by step {self.step} of {self.stage}, at a learning rate of "
                f"{self.schedule.rate(self.step - 1):g}. Lower train.lr or swag.lr, or set "
                "train.clip_norm."
            )

    def _mean_loss_sum(self) -> float:
        loss = float(self.mesh.world.sum(self.loss_sum)) / self.mesh.world.size
        self._check_finite(loss)
        return loss

    def _share_buffers(self) -> None:
        for buffer in filter(is_writable, self.model.buffers()):
            self.team.broadcast(buffer, 0)

    def _end_epoch(self) -> None:
        epoch, every = self.step // self.schedule.epoch_steps, self.config.train.validate_every
        row = {
            "epoch": epoch,
            "step": self.step,
            "lr": self.schedule.rate(self.step - 1),
            "train_loss": self._mean_loss_sum() / self.schedule.epoch_steps,
            "collections": self.aggregator.moments.count,
        }
        self.loss_sum.zero_()
        if every and epoch % every == 0 and "validation" in self.bench.dataset.splits:
            self._share_buffers()
            row |= self._validate("validation")
            if self.config.swag.validate_mean and self.aggregator.moments.count:
                row |= self._validate_mean()
            self.model.train()
        self.history.append(row)
        self._checkpoint()
        if self.burn_in is not None and self.step == self.schedule.burn_in:
            self.checkpoints.finish()
            last, shared = self.checkpoints.last, self.burn_in
            self.mesh.world.first(lambda: stored.copy_states(last, self.folder.checkpoints, shared))

    def _validate(self, prefix: str) -> dict[str, float]:
        """The metrics of each team's model, averaged over the teams."""
        teams = self.mesh.world.gather(self.bench.validate(self.model, self.team))[
            :: self.team.size
        ]
        means = {name: sum(team[name] for team in teams) / len(teams) for name in teams[0]}
        return {f"{prefix}_{name}": value for name, value in means.items() if math.isfinite(value)}

    def _validate_mean(self) -> dict[str, float]:
        iterate = {
            name: tensor.detach().clone() for name, tensor in model_state(self.model).items()
        }
        moments = self.aggregator.moments
        mean = moments.mean.new_zeros(self.aggregator.layout.size)
        mean[moments.start : moments.stop] = moments.mean
        with replacing_weights(self.model):
            self.aggregator.weights.write(self.mesh.replicas.sum(mean))
        self.bench.refresh(self.model)
        metrics = self._validate("swa_validation")
        self.model.train()
        load_tensors(self.model, iterate)
        return metrics

    def _checkpoint(self) -> None:
        state = None
        if self.team.rank == 0:
            optimizer = optimizer_tensors(self.model, self.optimizer)
            state = {f"model/{name}": t for name, t in model_state(self.model).items()}
            state |= {f"optimizer/{name}": t for name, t in optimizer.items()}
        over = self.collects and self.step == self.schedule.steps
        now = time.perf_counter()
        self.seconds, self._clock = self.seconds + now - self._clock, now
        progress: stored.Progress = {
            "step": self.step,
            "steps": self.schedule.steps,
            "data": fingerprint(self.bench.dataset),
            "loss_sum": self._mean_loss_sum(),
            "seconds": self.seconds,
            "history": list(self.history),
            "diagnostics": diagnose(self.aggregator) if over else None,
        }
        self.checkpoints.save(progress, state)
