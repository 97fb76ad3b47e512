"""The built-in kinds of data, tasks and models, each as `module:name`.

The engine reaches `automl/` only through these names, as it reaches a user's code. Nothing is imported
until it is needed, so a command starts without torch.
"""

import pkgutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

PACKAGE = Path(__file__).parent


class BuiltInModel(NamedTuple):
    """A model that `model.name` can name, and what the engine must know of it before it is built."""

    factory: str
    takes: Literal["images", "one array", "tokens"]
    predicts_distribution: bool = False  # of a numeric target, where others predict a Gaussian
    runs_under_vmap: bool = False  # so that several chains can share one forward pass
    is_pretrained: bool = False  # as a whole, so that its starting weights can be scored
    packages: tuple[str, ...] = ()  # that a served model imports for it


# Subclasses of `Spec`. `pack` takes the first that recognises its source.
KINDS = {
    "language": "automl.language.kind:Language",
    "text": "automl.text.kind:Text",
    "text_table": "automl.text.kind:TextTable",
    "table": "automl.tables.kind:Table",
    "image_arrays": "training.data.kinds.images.kind:ImageArrays",
    "arrays": "training.data.kinds.arrays:Arrays",
    "masks": "automl.images.masks:Masks",
    "images": "training.data.kinds.images.kind:Images",
    "torch": "training.data.datasets.kind:TorchData",
    "features": "automl.backbones.features:Features",
}

# Each makes a `Task` from a spec.
TASKS = {
    "classification": "training.tasks.classification:Classification",
    "regression": "training.tasks.registry:regression_for",
    "multilabel": "training.tasks.multilabel:Multilabel",
    "segmentation": "training.tasks.segmentation:Segmentation",
    "language_model": "training.tasks.language_model:LanguageModel",
}

_HUB = ("transformers", "peft")
MODELS = {
    "mlp": BuiltInModel("training.models.small:mlp", "one array", runs_under_vmap=True),
    "cnn": BuiltInModel("training.models.small:cnn", "images"),
    "convnet": BuiltInModel("training.models.small:convnet", "images"),
    "tabular": BuiltInModel(
        "automl.tables.gaussian_net:Tabular", "one array", runs_under_vmap=True
    ),
    "tablenet": BuiltInModel(
        "automl.tables.tablenet:TableNet",
        "one array",
        predicts_distribution=True,
        runs_under_vmap=True,
    ),
    "head": BuiltInModel(
        "automl.backbones.heads:Head", "one array", predicts_distribution=True, runs_under_vmap=True
    ),
    "unet": BuiltInModel("training.models.small:UNet", "images"),
    "text": BuiltInModel("automl.text.hub_models:TextModel", "tokens", packages=_HUB),
    "language": BuiltInModel(
        "automl.text.hub_models:CausalModel", "tokens", is_pretrained=True, packages=_HUB
    ),
    "vgg16": BuiltInModel("training.models.paper:vgg16", "images"),
    "preresnet164": BuiltInModel("training.models.paper:preresnet164", "images"),
    "wideresnet28x10": BuiltInModel("training.models.paper:wideresnet28x10", "images"),
    "resnet152": BuiltInModel("training.models.paper:resnet152", "images"),
}

# The steps that `model.backbone` adds to a run.
ADD_BACKBONE = "automl.backbones.embedding:with_backbone"
EMBEDDER = "automl.backbones.embedding:Embedder"
FINE_TUNED_MODEL = "automl.backbones.heads:FineTuned"
START_FINE_TUNING = "automl.backbones.fine_tuning:start_fine_tuning"

# `evaluate --data` for a language model's multiple-choice questions.
SCORE_QUESTIONS = "automl.language.questions:score_questions"

# Where other kinds of data come with a table.
LISTED_IMAGES = "automl.images.listed:listed_files"
TYPED_COLUMNS = "automl.tables.typed_columns:type_restorer"


def load(name: str) -> Any:
    """Import and return one of the objects above."""
    return pkgutil.resolve_name(f"{__package__}.{name}")


def is_present(name: str) -> bool:
    """Whether its top folder is there. The engine also runs without `automl/`."""
    return find_spec(f"{__package__}.{name.partition('.')[0]}") is not None
