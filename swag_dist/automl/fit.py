"""`swag-dist fit`: `pack` and `train` in one, with the recipe that suits the data."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from swag_dist.automl.text.kind import DEFAULT_BACKBONE
from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError, listing
from swag_dist.keys import tag
from swag_dist.service.jobs.claims import check_claim
from swag_dist.service.jobs.launch import Launcher
from swag_dist.service.jobs.train import train
from swag_dist.terminal import Terminal
from swag_dist.training.allocator import keep_freed_buffers
from swag_dist.training.config.load import (
    as_backbone,
    examples,
    known_keys,
    load_config,
    parse_overrides,
    unknown_key,
)
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.config.sections.run import RunConfig
from swag_dist.training.config.stored import folder_of, open_run
from swag_dist.training.data.index import INDEX, Dataset
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import kind_of, pack_path, show_packed
from swag_dist.training.data.prepare import CACHE, settings_for_data
from swag_dist.training.data.splitting import IfPlenty

# With any of these, the recipe's folds can't be counted on to stand in for held-out examples.
_AGAINST_FOLDS = {"swag.mode", "swag.chains", "scaling.sharding"}
_TUNES = get_args(ModelConfig.model_fields["tune"].annotation)


def _content_tag(path: Path) -> object:
    """A file's checksum. A folder may be huge, so its files' names, sizes and times stand for it."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [
        (str(file.relative_to(path)), file.stat().st_size, file.stat().st_mtime_ns)
        for file in files
    ]


def _run_name(source: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", Path(source).resolve().stem).strip("-_.+")[:100] or "run"


def fit_source(
    source: str,
    options: SourceOptions,
    overrides: Sequence[str],
    terminal: Terminal,
    unset: Sequence[str],
) -> None:
    """Pack a file or folder, choose its recipe, and train it.

    `unset` names the sizes of held-out splits that the user has left to us.
    """
    name = "+".join(map(_run_name, [source, *options.more]))[:100]
    overrides = [f"run.name={name}", *overrides]
    given, path = parse_overrides(overrides), Path(source).expanduser()
    if "data.source" in given:
        raise UsageError(
            "fit makes data.source from its first argument. To name packed data, use train."
        )
    if (path / INDEX).exists():
        raise UsageError(
            f"{path} is packed already. Use: swag-dist train RECIPE data.source={path}"
        )
    for key in given:
        if key not in known_keys() and not key.startswith(("model.args.", "baselines.", "sweep.")):
            raise UsageError(unknown_key(key))
    backbone, tune = given.get("model.backbone", "auto"), given.get("model.tune", "head")
    if tune not in _TUNES:
        raise UsageError(f"model.tune is one of {listing(_TUNES)}, not {tune!r}.")
    if options.text and backbone and not options.tokenizer:
        options = replace(
            options, backbone=DEFAULT_BACKBONE if backbone == "auto" else as_backbone(str(backbone))
        )
    keeps_folds = given.get("swag.mode") == "folds" or not given.keys() & _AGAINST_FOLDS
    kind = kind_of(path, options) if path.exists() else None
    is_pretrained = kind and kind.suits_backbone and backbone
    if keeps_folds and kind and (tune == "head" if is_pretrained else kind.suits_folds):
        if_plenty: dict[str, Any] = {name: IfPlenty(getattr(options, name)) for name in unset}
        options = replace(options, **if_plenty)

    inputs = [
        _content_tag(file)
        for file in (path, *options.more_paths, options.test_path)
        if file and file.exists()
    ]
    sizes = [type(size).__name__ for size in (options.validation_size, options.test_size)]
    storage = Location.of(given.get("run.storage", RunConfig().storage))
    out = storage / f"{CACHE}/{_run_name(source)}-{tag(inputs, vars(options), sizes)}"
    if packs := not (out / INDEX).exists():
        show_packed(terminal, *pack_path(source, options, out, terminal), out)
        terminal.say("")
    spec = Dataset.open(out).spec
    if (recipe := f"pretrained-{tune}" if is_pretrained else spec.recipe) is None:
        raise UsageError(
            f"Such data needs a model of your own. Name it in a config, with data.source: {out}"
        )

    if is_pretrained and backbone == "auto":  # so that the run's config says which it was
        overrides.append(f"model.backbone={json.dumps(spec.default_backbone)}")
    config = settings_for_data(
        load_config(str(examples()[recipe]), [*overrides, f"data.source={out.uri}"])
    )
    run = folder_of(config)
    if (
        run.config.exists()
        and run.checkpoints.exists()
        and open_run(run.root.uri)[1].data.source != config.data.source
    ):
        raise UsageError(
            f"{run.root} was fitted to other data, or with other options. Add run.name=NAME, or delete that folder."
        )
    check_claim(run, config)
    keep_freed_buffers()
    use_ray = config.scaling.workers > 1 or bool(config.scaling.address)
    train(Launcher(config, terminal, use_ray, terminal.verbose), just_packed=packs)
    where = shlex.quote(str(run.root))
    terminal.say(f"\nTo serve it: swag-dist serve {where}")
    terminal.say(f"Next: swag-dist predict {where} NEW_DATA --out predictions.csv")
