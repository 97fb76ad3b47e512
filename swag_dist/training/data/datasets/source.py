"""Calls the function that gives a user's Datasets."""

import copy
import json
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

from torch.utils.data import Subset

from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.keys import derive_seed
from swag_dist.training.config.load import top_module
from swag_dist.training.config.sections.data import DataConfig
from swag_dist.training.data.datasets.survey import Survey, survey
from swag_dist.training.data.seeded import SeededDataset, running_user_code
from swag_dist.training.seeding import seed_generators
from swag_dist.user_code import call_with_settings, import_object, use_code

SPLITS = ("train", "validation", "test", "ood")
UNAUGMENTED = "unaugmented"  # the training examples, with the transform of a held-out Dataset


class SurveyedDataset(SeededDataset):
    """One of a job's Datasets."""

    @cached_property
    def survey(self) -> Survey:
        return survey(self)


def _call(function: Callable[..., Any], settings: DataConfig) -> Mapping[str, Any]:
    """It is seeded, so that a `random_split` in it is the same on every worker."""
    with running_user_code(f"The data source {settings.source}", settings.folder):
        seed_generators(derive_seed(settings.seed, "source"))
        returned = call_with_settings(function, "data.args", settings.args)
    if isinstance(returned, tuple):
        raise UsageError(
            f'{settings.source} returns a tuple. Name its parts, as in {{"train": …, "validation": …, "test": …}}.'
        )
    if not isinstance(returned, Mapping):
        return {"train": returned}
    return {name: dataset for name, dataset in returned.items() if dataset is not None}


def _with_transform_of(dataset: Any, other: Any) -> Any:
    """A copy of a Dataset with another's `transform`, as torchvision's have one. None if they have none."""
    while isinstance(other, Subset):
        other = other.dataset
    if isinstance(dataset, Subset):
        inner = _with_transform_of(dataset.dataset, other)
        return None if inner is None else Subset(inner, dataset.indices)
    if type(dataset) is not type(other) or "transform" not in getattr(dataset, "__dict__", {}):
        return None
    twin = copy.copy(dataset)
    for name in vars(dataset).keys() & {"transform", "transforms", "target_transform"}:
        setattr(twin, name, getattr(other, name))
    return twin


@lru_cache(maxsize=1)
def _load(function: Callable[..., Any], settings_text: str) -> dict[str, SurveyedDataset]:
    settings = DataConfig.model_validate(json.loads(settings_text))
    returned, source = dict(_call(function, settings)), settings.source
    if unknown := [str(name) for name in returned if name not in SPLITS]:
        raise UsageError(
            f"{source} returns {unknown[0]!r}, but the splits are {listing(SPLITS)}."
            + suggest("validation" if unknown[0].startswith("val") else unknown[0], SPLITS)
        )
    if "train" not in returned:
        raise UsageError(f'{source} should return a Dataset under "train".')
    for name in returned.keys() - {"train"}:
        if returned[name] is returned["train"]:
            raise UsageError(
                f"{source} returns its training examples as the {name} set too. Leave that out."
            )
    datasets = {
        name: SurveyedDataset(dataset, f"The {name} set of {source}", settings.folder)
        for name, dataset in returned.items()
    }
    twin = _with_transform_of(returned["train"], returned.get("validation", returned.get("test")))
    if twin is not None:
        datasets[UNAUGMENTED] = SurveyedDataset(twin, datasets["train"].name, settings.folder)
    return datasets


def load_datasets(settings: DataConfig) -> Mapping[str, SurveyedDataset]:
    """Return the source's Datasets by split. A process calls the function once, for all trainings on that data."""
    called_with = settings.model_dump_json(include={"source", "args", "seed", "folder"})
    with running_user_code(f"Importing {settings.source}", settings.folder):
        function = import_object(settings.source)
    return _load(function, called_with)


def forget_datasets() -> None:
    """Let go of the loaded Datasets, so that the next job in this process reads them anew."""
    _load.cache_clear()


def dataset_named(source: str, split: str, run_data: DataConfig | None) -> SeededDataset:
    """Return the Dataset to predict or score that a `module:function` gives.

    The function may be in the working directory. It gets no arguments, unless it is the run's own source. If it
    returns several Datasets, `split` chooses.
    """
    use_code(Location.of("."), [top_module(source)])
    is_the_run_s = run_data is not None and run_data.source == source
    settings = run_data if run_data and is_the_run_s else DataConfig(source=source)
    returned = _call(import_object(source), settings)
    if len(returned) == 1 and not is_the_run_s:
        (split,) = returned
    if split not in returned:
        raise UsageError(f"{source} has no split {split!r}, only {listing(returned)}.")
    return SeededDataset(returned[split], f"The Dataset of {source}", settings.folder)
