"""Checks that weights from elsewhere get their inputs as they did in their own training."""

import json

import torch
from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.inference.calibration.temperature import fit_temperature
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.data import DataConfig, NormalizeConfig
from swag_dist.training.data.examples import Examples, rebatch
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.loader import Loader, Preprocessor
from swag_dist.training.data.spec import Spec
from swag_dist.training.data.starting_weights import parent_run
from swag_dist.training.tasks.base import Task
from swag_dist.user_code import wrap_user_errors

_EXAMPLES, _BATCH_SIZE = 256, 16
_STANDARD_ERRORS, _LEAST_SHARE = 3, 0.02  # for another normalisation to be clearly better
_CPU = torch.device("cpu")


def _setting(normalize: NormalizeConfig) -> str:
    return f"'data.normalize={json.dumps(normalize.model_dump())}'"


@torch.no_grad()
def _losses(model: nn.Module, task: Task, spec: Spec, examples: Examples) -> Tensor:
    """Each example's NLL (n,), at the best temperature."""
    batches = map(Preprocessor(spec, _CPU), rebatch([examples], _BATCH_SIZE))
    with wrap_user_errors("The model"):
        statistics = torch.cat([task.statistics(task.forward(model, batch)) for batch in batches])
    targets = Preprocessor(spec, _CPU)(examples)["y"]
    return fit_temperature(task, statistics.double(), targets).losses.nan_to_num(1e6, 1e6)


def check_preparation(config: Config, dataset: Dataset, task: Task, model: nn.Module) -> None:
    """Raise if `model`, which holds the starting weights, may expect other inputs than it would get.

    A run says how its inputs were prepared. A file doesn't, so the usual ways are tried on it.
    """
    spec, weights = dataset.spec, config.model.weights
    if not weights or config.data.normalize or config.model.backbone or parent_run(config):
        return
    if spec.column_inputs() and ":" in config.model.name:
        raise UsageError(
            f"pack orders, encodes and normalises a table's columns in its own way, which {weights} can't "
            "know. Save the inputs as it takes them in an .npz file, and pack that --as-is."
        )
    if not (usual := spec.usual_normalisations()):
        return
    if config.model.reinitialize or any(tensor.is_meta for tensor in model.parameters()):
        raise UsageError(
            f"Say how the inputs of {weights} were normalised in its own training, as in {_setting(usual[-1])}."
        )
    loader = Loader(dataset.splits["train"], Preprocessor(spec, _CPU), memory_bytes=0)
    examples, model = loader.subset(_EXAMPLES, config.data.seed), model.float().eval()
    ours = _losses(model, task, spec, examples)
    settings: list[DataConfig] = [
        config.data.model_copy(update={"normalize": way}) for way in usual
    ]
    gains = [ours - _losses(model, task, spec.with_settings(way), examples) for way in settings]
    best = max(range(len(gains)), key=lambda index: float(gains[index].mean()))
    gain, error = float(gains[best].mean()), float(gains[best].std()) / len(ours) ** 0.5
    if gain > max(_STANDARD_ERRORS * error, _LEAST_SHARE * abs(float(ours.mean()))):
        raise UsageError(
            f"{weights} wasn't trained on inputs that are normalised as this data's are: its NLL is "
            f"{ours.mean():.3f} on those, but {ours.mean() - gain:.3f} with {_setting(usual[best])}. Add "
            "that setting, or the normalisation of its own training."
        )
