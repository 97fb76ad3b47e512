"""One network that has learned calibrated SWAG's averaged prediction, and so costs one pass."""

from collections.abc import Sequence
from dataclasses import replace

from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.posterior.layout import FlatWeights
from swag_dist.core.posterior.state import load_tensors, model_state
from swag_dist.core.store.checkpoint import read_last
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import UsageError
from swag_dist.inference.ensembles.ensemble import Ensemble, SomeMembers
from swag_dist.inference.hooks.distillation import build_distiller
from swag_dist.inference.methods.base import JobMethod
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.inference.methods.registry import best_swag_method
from swag_dist.training.data.module import DataModule
from swag_dist.training.models.sharding import checkpoint_activations
from swag_dist.training.tasks.base import Task


class _CrossedStudent(SomeMembers):
    needs_batchnorm_refresh = False

    def __init__(self, student: Ensemble, by_fold: Sequence[Ensemble]) -> None:
        super().__init__(student, range(1))
        self._by_fold = by_fold

    def of_fold(self, fold: int) -> Ensemble:
        return self._by_fold[fold]


class SwagDistilled(JobMethod):
    """One network that has learned SWAG's averaged prediction. It starts from the mean, and gets a temperature at
    the end.
    """

    name, position = "swag_distilled", 61

    def applies(self) -> bool:
        return self.config.distill.epochs > 0

    def check(self, task: Task, has_validation: bool) -> None:
        if not has_validation or type(task).distillation_loss is Task.distillation_loss:
            raise UsageError(
                "distill.epochs needs validation data to calibrate the student on, and a task that "
                "defines `distillation_loss`."
            )

    def fit(self, context: FitContext) -> Fitted:
        if context.world.size > self.config.train.batch_size:
            raise UsageError(f"train.batch_size is too small for {context.world.size} workers.")
        teacher = best_swag_method(context).fitted(context).ensemble
        assert teacher.recipe is not None
        # Other settings, or another teacher, get a folder of their own.
        settings = self.config.distill.model_dump() | {
            "teacher": teacher.recipe.model_dump(),
            "batchnorm_examples": context.settings.batchnorm_examples,
        }
        context.world.first(lambda: context.run.claim_baseline(self.name, settings))
        folder = context.run.baseline(self.name, settings)
        job = self.job(context)
        self._train(context, teacher, context.draws(scale=0), job.data, folder)
        student = job.last_weights([folder])
        if context.out_of_fold:  # for its calibration, each chain teaches a student of its own
            folders = [RunFolder(folder.root / f"fold-{fold}") for fold in range(self.chains)]
            for fold, student_folder in enumerate(folders):
                start = context.draws(scale=0).of_fold(fold)
                self._train(
                    context, teacher.of_fold(fold), start, job.data.of_chain(fold), student_folder
                )
            student = _CrossedStudent(student, [job.last_weights([folder]) for folder in folders])
        student.chains = teacher.chains
        caveat = (
            f"{self.name} is a single network, so it can't split its uncertainty into data and "
            "model parts. It gives only total_uncertainty."
        )
        return replace(
            context.tempered(student),
            splits_uncertainty=False,
            caveats=[caveat],
            extra_epochs=self.config.distill.epochs,
            extra_seconds=read_last(folder.checkpoints)["seconds"],
        )

    def _train(
        self,
        context: FitContext,
        teacher: Ensemble,
        mean: Ensemble,
        data: DataModule,
        folder: RunFolder,
    ) -> None:
        student = self.job(context).build_model(self.config.model)
        mean.load([0] * context.world.size, context.scorer.refresh)
        load_tensors(student, model_state(mean.model))
        for tensor in FlatWeights(student, context.posterior.snapshot.layout).rest().values():
            tensor.requires_grad_(False)  # as they were while SWAG collected
        if self.config.train.activation_checkpointing:
            checkpoint_activations(student, self.config.scaling.blocks)
        mesh = Mesh.single(context.world)
        build_distiller(
            student, teacher, context.scorer, data, mesh, folder, context.reporter
        ).run()
