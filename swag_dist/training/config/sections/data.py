"""The config's section `data`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from swag_dist.training.config.sections.base import (
    Fraction,
    ImportPath,
    Natural,
    Positive,
    Section,
    is_import_path,
)

_ONLY_FOR_SHARDS = (
    "transform",
    "label",
    "input",
    "classes",
    "image_size",
    "center_crop",
    "normalize",
    "augment",
)


class AugmentConfig(Section):
    """Random changes to training images. Evaluation uses none."""

    crop: Natural = 0
    """Shifts each image by up to this many pixels. 4 is usual for CIFAR."""
    fill: Literal["mean", "black"] = "mean"
    """The colour of the border that a shift uncovers. The paper's recipes use `black`."""
    flip: bool = False
    """Mirrors half of the images. Leave it off where left and right differ, as in digits."""
    resized_crop: bool = False
    """Cuts a random part and resizes it, as ImageNet recipes do. Use it for photographs."""


class NormalizeConfig(Section):
    """The statistics that inputs are standardised with. By default they are measured on the
    training data."""

    mean: list[float]
    """Each channel's or feature's mean, or one for all features, with 8-bit images counted from 0 to 1.
    Set it to what a pretrained model expects."""
    std: list[Positive]
    """Each channel's standard deviation, on the same scale."""


class DataConfig(Section):
    """What to train and evaluate on."""

    source: Annotated[str, Field(min_length=1)]
    """A `module:function` that returns [your torch Datasets](../guides/own-training.md), a folder made by
    `swag-dist pack`, a pattern of WebDataset shards with braces or `*`, or one of `digits`, `fashion-mnist`,
    `cifar10` and `cifar100`."""
    args: dict[str, Any] = {}
    """Keyword arguments for that function."""
    collate: ImportPath | None = None
    """A `module:function` that makes a batch of a list of its examples; by default torch's. If it has a
    parameter `training`, that says whether the batch will be trained on."""
    transform: ImportPath | None = None
    """For shards and packed data, a `module:function` that
    [changes each decoded example](../guides/webdataset.md#transform-each-example).
    It is called with the sample, and with whether that will be trained on."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """Where a WebDataset sample's label is: an extension such as `txt`, or a path into JSON such as
    `json.label`. By default it is the `.cls` file."""
    input: Annotated[str, Field(min_length=1)] | None = None
    """The extension of a WebDataset sample's input, such as `left.png`. Set it if a sample has
    several images or arrays."""
    folder: str | None = None
    """Where a built-in set's raw files are, for machines that can't download them. Fashion-MNIST is
    also found in Debian's `dataset-fashion-mnist`. For your own Datasets, it is the working directory
    that their relative paths start from, by default the one in which you started the job."""
    validation: Natural | Fraction | str | None = None
    """The examples to calibrate on: a fraction or a number to hold out (by default 0.1), or a
    pattern of shards. Packed data already has its splits."""
    test: Natural | Fraction | str | None = None
    """The examples that results are reported on, given like `data.validation`. Nothing is fitted or
    chosen on those that are scored."""
    seed: Natural = 0
    """Seeds which examples are held out. Keep it the same for runs that you compare."""
    keep_apart: bool = True
    """Scores a run only on examples that its weights never saw: no duplicates among WebDataset shards or
    in `evaluate --data`, and none that trained the run in `model.weights`. `false` doesn't look."""
    validation_unseen: bool = False
    """Vouches that the weights in `model.weights` never trained on the validation examples. Otherwise a
    run [calibrates on a part of the test set](holding-out.md#starting-from-trained-weights) that you gave."""
    classes: Annotated[list[Natural | str], Field(min_length=2)] | None = None
    """The names or numbers of the classes to train on; by default all. The others become
    out-of-domain examples, which tests whether uncertainty notices them."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Resizes images to this many pixels a side. Set it to what a pretrained model expects."""
    center_crop: Annotated[float, Field(gt=0, le=1)] = 1
    """Uses only this share of an image file's shorter side, wherever no resized crop is cut. 0.875
    is ImageNet's usual 224 of 256."""
    normalize: NormalizeConfig | None = None
    augment: AugmentConfig = AugmentConfig()
    memory_mb: Positive = 512
    """How much of each split a worker keeps in memory. A larger split streams from its shards.
    Raise it if there is room, as that trains faster."""
    loader_threads: Natural = 4
    """Processes that decode image files, or read your Datasets, on each worker. Raise it if the GPU
    waits for data. It doesn't change the batches."""

    @property
    def is_function(self) -> bool:
        """Whether the source is a function that returns torch Datasets. Otherwise it is shards."""
        return is_import_path(self.source)

    @model_validator(mode="after")
    def _suits_the_source(self) -> Self:
        for key in _ONLY_FOR_SHARDS if self.is_function else ("args", "collate"):
            if getattr(self, key) == DataConfig.model_fields[key].default:
                continue
            if self.is_function:
                raise ValueError(
                    f"data.{key} applies to packed data and shards. With {self.source}, do that in your Dataset."
                )
            raise ValueError(f"data.{key} needs a data.source of the form module:function.")
        if self.is_function and str in (type(self.validation), type(self.test)):
            raise ValueError(
                "data.validation and data.test are sizes if the source is a function. To give other "
                'examples, return them from it under "validation" and "test".'
            )
        return self
