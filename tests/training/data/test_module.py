"""Training and evaluation need nothing of their data but a `DataModule`."""

from dataclasses import dataclass

import torch

from swag_dist import Classification
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.inference.evaluation.evaluate import evaluate_run
from swag_dist.inference.methods.context import TrainedJob
from swag_dist.inference.methods.registry import methods_for
from swag_dist.service.workers.trainings import train_chains
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.batch import select_rows
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.module import DataModule
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.reporter import Reporter
from tests.support.runs import small


@dataclass
class Tensors:
    batch: dict

    examples = property(lambda self: len(self.batch["y"]))
    metadata = property(lambda self: {})
    identity = property(lambda self: [float(self.batch["x"].sum())])

    def batches(self, start, stop):
        return (select_rows(self.batch, rows) for rows in torch.arange(start, stop).split(64))

    def only(self, chosen):
        return lambda: Tensors(select_rows(self.batch, chosen)).batches(0, int(chosen.sum()))


class InMemory(DataModule):
    sizes, fingerprint = dict.fromkeys(["train", "validation", "test"], 320), "fixed"
    batchnorm_batches = ()

    def ordered(self, split, noise_std=0.0):
        x = torch.randn(320, 4, generator=torch.Generator().manual_seed(len(split)))
        return Tensors({"x": x, "y": (x[:, 0] > 0).long()})

    def epoch(self, seed, batch_size, replica, replicas, first_step):
        order = torch.randperm(320, generator=torch.Generator().manual_seed(seed))
        for rows in order.split(batch_size)[first_step:]:
            yield select_rows(self.ordered("train").batch, rows[replica::replicas])

    def with_config(self, config):
        return InMemory(config, self.spec, self.device)


def test_tensors_in_memory_are_trained_on_and_scored(tmp_path):
    config = small("nowhere", tmp_path)
    spec = Arrays(inputs={"x": Field(dtype="float32", shape=[4])}, classes=["no", "yes"])
    data, run, task = InMemory(config, spec), folder_of(config), Classification(spec)
    assert train_chains(data, task, run, Reporter())
    context = TrainedJob(data, task, run, Mesh.create().world).context(Reporter())
    evaluate_run(context, methods_for(config), None)
    results = run.pending.read_results()
    assert results.data.examples == data.sizes and results.test["swag"]["accuracy"] > 0.9
