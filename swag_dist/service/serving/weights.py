"""Writes a run's SWA weights, and draws, in the forms that load without this package."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from swag_dist.core.posterior.batchnorm import batchnorm_statistics
from swag_dist.core.posterior.packed import is_dense
from swag_dist.core.store.registry import pinned
from swag_dist.errors import UsageError, listing
from swag_dist.inference.ensembles.trees import Blend
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.terminal import Terminal
from swag_dist.user_code import wrap_user_errors

_MARK = "swag-dist"  # in a file's metadata, by which a later export may replace it
_MARK_FILE = "swag_dist.txt"  # the same for a folder


def _drawing_method(run: StoredModel, method: str | None, draws: int) -> str:
    """The method whose draws are written: the one named, or the default if that draws, or else `swag`."""
    recipe = run.method(name := method or run.record.default).ensemble.network_recipe
    if method is None and not (recipe and recipe.scale):
        recipe = run.method(name := "swag").ensemble.recipe
    if not recipe or not recipe.scale:
        raise UsageError(f"{name} has no draws to export. Leave --method out.")
    if draws > recipe.draws:
        raise UsageError(
            f"The run has {recipe.draws} draws. For more, first run: swag-dist evaluate RUN "
            f"evaluate.num_samples={draws} --replace"
        )
    return name


def _networks(run: StoredModel, drawing: str | None, draws: int) -> Iterator[nn.Module]:
    """Yield the model with the SWA weights, and then with each draw. Each has its own BatchNorm statistics."""
    run.ensemble("swa").load([0], refresh=None)
    yield run.model
    for draw in range(draws):
        ensemble = run.ensemble(str(drawing))
        (ensemble.network if isinstance(ensemble, Blend) else ensemble).load([draw], refresh=None)
        yield run.model


def _write_file(model: nn.Module, file: Path) -> None:
    state = model.state_dict()
    if others := [
        name for name, value in state.items() if not (isinstance(value, Tensor) and is_dense(value))
    ]:
        raise UsageError(
            f"safetensors holds only dense tensors, unlike the model's {listing(others)}."
        )
    # Each name of a tied weight gets a copy, so that `load_state_dict` finds them all.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()
    }
    safetensors.torch.save_file(tensors, file, {"format": "pt", "written_by": _MARK})


def _hugging_face_model(model: nn.Module) -> Any:
    """The model itself, or the part of it that has all its weights and can save them."""
    for module in model.modules():
        has_all = sum(1 for _ in module.parameters()) == sum(1 for _ in model.parameters())
        if has_all and hasattr(module, "save_pretrained"):
            return module
    raise UsageError(
        "A folder is for a Hugging Face or PEFT model, and this model isn't one, or has layers beside it. "
        "Name a FILE.safetensors."
    )


def _write_folder(run: StoredModel, model: nn.Module, folder: Path) -> None:
    network, covered = (
        _hugging_face_model(model),
        sum(p.numel() for p in model.parameters() if p.requires_grad),
    )
    with wrap_user_errors("Saving the model"):
        if not getattr(network, "peft_config", None):
            network.save_pretrained(folder)
            return
        import peft

        adapter = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        if (
            batchnorm_statistics(model)
            or sum(tensor.numel() for tensor in adapter.values()) < covered
        ):
            raise UsageError(
                "Training changed more of this model than its adapter holds. Name a FILE.safetensors."
            )
        if isinstance(network, peft.PeftModel):
            network.save_pretrained(folder)
            return
        # Adapters that were injected into a plain model are named as a PeftModel would name them.
        settings = network.peft_config["default"]
        settings.base_model_name_or_path = (
            getattr(model, "checkpoint", None) or network.name_or_path
        )
        settings.task_type = settings.task_type or ("CAUSAL_LM" if run.spec.vocabulary else None)
        settings.save_pretrained(folder)
        named = {
            f"base_model.model.{name}": tensor.contiguous() for name, tensor in adapter.items()
        }
        safetensors.torch.save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def _is_earlier_export(path: Path) -> bool:
    if path.is_dir():
        return (path / _MARK_FILE).exists() or not any(path.iterdir())
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("written_by") == _MARK
    except safetensors.SafetensorError:
        return False


def export_weights(
    run: str,
    out: Path,
    terminal: Terminal,
    *,
    as_folder: bool,
    draws: int,
    method: str | None,
    **options: Any,
) -> None:
    """Write the SWA weights to `out`, and each draw beside it. `options` are the `model` and `trust_code`."""
    if method and not draws:
        raise UsageError(
            "The weights are those of `swa`. --method chooses whose --draws are added."
        )
    out = Path(os.path.abspath(out))
    stem, suffix = (out.name, "") if as_folder else (out.stem, out.suffix)
    paths = [out, *(out.with_name(f"{stem}-draw-{draw}{suffix}") for draw in range(draws))]
    if taken := [
        path
        for path in paths
        if path.exists() and not (path.is_dir() == as_folder and _is_earlier_export(path))
    ]:
        raise UsageError(f"{taken[0]} exists, and isn't an earlier export. Name another --out.")
    opened = StoredModel(pinned(run), device="cpu", **options)
    drawing = _drawing_method(opened, method, draws) if draws else None
    out.parent.mkdir(parents=True, exist_ok=True)
    for done, (path, model) in enumerate(
        zip(paths, _networks(opened, drawing, draws), strict=True)
    ):
        terminal.progress("writing the weights", done, len(paths))
        with tempfile.TemporaryDirectory(dir=out.parent) as staging:
            if as_folder:
                _write_folder(opened, model, Path(staging))
                Path(staging, _MARK_FILE).write_text(
                    f"Exported by {_MARK} from {opened.folder.root.name}.\n"
                )
                shutil.copytree(staging, path, dirs_exist_ok=True, copy_function=shutil.move)
                path.chmod(out.parent.stat().st_mode)  # a temporary folder is private
            else:
                _write_file(model, Path(staging, path.name))
                Path(staging, path.name).replace(path)
    terminal.end_progress()
    terminal.say(f"Wrote the SWA weights to {out}.")
    if drawing:
        terminal.say(f"Wrote {draws} draws of {drawing} beside it, from {paths[1].name} on.")
    default = opened.method(opened.record.default).ensemble
    if default.trees or default.trees_weight:
        terminal.warn(
            f"predict uses {opened.record.default}, whose trees aren't in these files. An ONNX export includes them."
        )
    if opened.spec.mean or opened.record.backbone or opened.spec.target_std != 1:
        terminal.warn(
            "These weights work on inputs or targets that the job has normalised. An ONNX export includes that step."
        )
