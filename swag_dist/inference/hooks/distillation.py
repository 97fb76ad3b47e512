"""Trains one network, the student, to predict what an ensemble does (Hinton et al. 2015).

The loss is linear in the teacher's statistics. So one member at a time gives the whole average's
gradient in expectation, for one extra forward pass a step and no stored predictions.

On training examples the members nearly agree, which leaves little to learn. The student therefore
sees blends of two examples (mixup), as in Beyer et al. 2022. Inputs that aren't normalised, such as
tokens, can't be blended and are used as they are.
"""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.store.run import RunFolder
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.keys import derive_seed
from swag_dist.training.checkpoints import Checkpointer
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.module import DataModule
from swag_dist.training.hooks import ReportProgress
from swag_dist.training.optimizers import build_optimizer
from swag_dist.training.reporter import Reporter
from swag_dist.training.resuming import Resume, SaveCheckpoints
from swag_dist.training.trainer import Hook, Trainer

# Making a draw costs more than a step, so a member teaches for up to this many, as long as each
# still gets this many turns.
_LONGEST_TURN, _LEAST_TURNS = 8, 4


class _CosineToZero(Schedule):
    """No burn-in to end and nothing to collect: the rate just falls."""

    @property
    def burn_in(self) -> int:
        return self.steps

    def learning_rate(self, step: int) -> float:
        return self.config.train.lr * (1 + math.cos(math.pi * step / self.steps)) / 2


class _ChangeTeacher(Hook):
    """Keeps the member whose turn it is in the teacher's model, the same one on every rank."""

    def __init__(self, teacher: Ensemble, scorer: Scorer, steps: int) -> None:
        self._teacher, self._scorer = teacher, scorer
        self._turn_steps = max(1, min(_LONGEST_TURN, steps // (_LEAST_TURNS * teacher.size)))

    def before_wrapping(self, trainer: Trainer) -> None:
        member = trainer.step // self._turn_steps % self._teacher.size
        self._teacher.load([member] * self._teacher.world.size, self._scorer.refresh)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step % self._turn_steps == 0:
            self.before_wrapping(trainer)


def _blended(inputs: Tensor) -> Tensor:
    """Move each example up to half way towards its neighbour in the shuffled batch."""
    way = torch.rand(len(inputs), *[1] * (inputs.ndim - 1), device=inputs.device) / 2
    return inputs.lerp(inputs.roll(1, 0), way)


def _student_config(config: Config) -> Config:
    keeps_optimizer = config.train.is_adaptive
    changes = {
        "epochs": config.distill.epochs,
        "lr": config.distill.lr or config.swag_lr,
        "weight_decay": 0.0,  # the teacher is all the regulariser that is wanted
        "optimizer": config.train.optimizer if keeps_optimizer else "sgd",
    }
    run = config.run.model_copy(update={"seed": derive_seed(config.run.seed, "distill")})
    return config.model_copy(update={"run": run, "train": config.train.model_copy(update=changes)})


def build_distiller(
    student: nn.Module,
    teacher: Ensemble,
    scorer: Scorer,
    data: DataModule,
    mesh: Mesh,
    folder: RunFolder,
    reporter: Reporter,
) -> Trainer:
    """Make the `Trainer` of a student. Its checkpoints go to `folder`, from which it resumes. Call on every rank."""
    config, examples, task = _student_config(data.config), data.sizes["train"], scorer.task
    schedule = _CosineToZero(config, examples // config.train.batch_size)

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        if task.spec.mean:
            batch = batch | {"x": _blended(batch["x"])}
        taught, dtype = scorer.statistics(teacher.model, batch), data.autocast_dtype
        with torch.autocast(data.device.type, dtype) if dtype else nullcontext():
            output = task.forward(model, batch)
        return task.distillation_loss(output, taught)

    files = Checkpointer(folder, mesh, data.device, None, config.checkpoint, reporter)
    hooks = [
        _ChangeTeacher(teacher, scorer, schedule.steps),
        ReportProgress(reporter),
        Resume(files, data.fingerprint),
        SaveCheckpoints(files, data.fingerprint, config.checkpoint.every_steps),
    ]
    optimizer = build_optimizer(student, config.train, examples)
    return Trainer(
        student,
        optimizer,
        data.epoch,
        loss,
        schedule,
        mesh,
        config.train,
        config.run.seed,
        config.independent,
        hooks,
        "distilling",
        "distill.lr",
    )
