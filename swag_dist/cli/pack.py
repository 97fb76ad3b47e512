"""`swag-dist pack`, and `fit`, which has the same options."""

import inspect
import shlex
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from swag_dist.cli.options import Decimal, Encoding, Verbose, resumable, terminal
from swag_dist.errors import UsageError
from swag_dist.training.data.options import SourceOptions


class TaskName(StrEnum):
    """The tasks that `pack --task` takes."""

    classification = "classification"
    regression = "regression"
    multilabel = "multilabel"
    segmentation = "segmentation"
    language_model = "language_model"


class DateOrder(StrEnum):
    """Whether the day or the month comes first."""

    dmy = "dmy"
    mdy = "mdy"


def _for_tables(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="Tables and text")


def _for_masks(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Segmentation")


def _size(text: str, option: str) -> int | float:
    """A number of examples, or a fraction of them."""
    try:
        size = int(text) if text.isdigit() else float(text)
    except ValueError:
        size = -1.0
    if isinstance(size, float) and not 0 <= size < 1:
        raise UsageError(f"{option} is a fraction below 1 or a number of examples, not {text!r}.")
    return size


def pack(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Tables (CSV, Excel, Parquet, JSONL), folders of images, text, NumPy arrays, or a built-in name.",
        ),
    ],
    out: Annotated[str, typer.Option(help="A new folder or s3:// URI.")],
    target: Annotated[
        list[str] | None,
        typer.Option(help="The column or array to predict. Repeatable for columns."),
    ] = None,
    test: Annotated[
        str | None, typer.Option(help="The test examples, in the form of SOURCE.")
    ] = None,
    validation_size: Annotated[
        str, typer.Option(help="The fraction or number of examples to calibrate on.")
    ] = "0.1",
    test_size: Annotated[
        str, typer.Option(help="The same for the test set, if none is given.")
    ] = "0.1",
    random_split: Annotated[
        bool,
        typer.Option(
            "--random-split",
            help="Hold out single examples at random, without looking for duplicates, groups or a trend.",
        ),
    ] = False,
    task: Annotated[
        TaskName | None, typer.Option(help="By default it is guessed from the target.")
    ] = None,
    log_target: Annotated[
        bool, typer.Option("--log-target", help="Model the logarithm, as suits prices and counts.")
    ] = False,
    drop: Annotated[list[str] | None, _for_tables("A column to leave out. Repeatable.")] = None,
    categorical: Annotated[
        list[str] | None, _for_tables("A column of categories. Repeatable.")
    ] = None,
    numeric: Annotated[
        list[str] | None,
        _for_tables("A column of numbers, even if it looks like an id. Repeatable."),
    ] = None,
    group: Annotated[
        str | None,
        _for_tables("Keep the rows that share this column's value in one split."),
    ] = None,
    time: Annotated[
        str | None,
        _for_tables("Hold out the latest rows by this column."),
    ] = None,
    weight: Annotated[
        str | None,
        _for_tables("A column of how much each row counts, in training and in the results."),
    ] = None,
    no_header: Annotated[
        bool,
        _for_tables("The first row is data. Columns are named 1, 2, 3 and so on.", "--no-header"),
    ] = False,
    encoding: Encoding = None,
    decimal: Decimal = None,
    date_order: Annotated[
        DateOrder | None,
        _for_tables("The order of dates such as 01/02/2024, where it is in doubt."),
    ] = None,
    text: Annotated[
        str | None,
        _for_tables(
            "A column of text, for which fit uses a pretrained model. With --tokenizer it is the only input."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None, _for_tables("The Hugging Face model for --text, or for a language model.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="A language model's tokens in one example; by default 256.",
            rich_help_panel="Tables and text",
        ),
    ] = None,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Hand arrays to the model unchanged, as sequences need.")
    ] = False,
    ignore: Annotated[
        int | None,
        typer.Option(
            help="The label of pixels or examples that have none. By default it is -100 or 255, "
            "among classes that are counted from 0."
        ),
    ] = None,
    image_size: Annotated[
        str | None, _for_masks("Resize to this, such as 240x180; by default to at most 256 a side.")
    ] = None,
    folder: Annotated[str | None, typer.Option(help="Where a built-in set's files are.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds which examples are held out.")] = 0,
) -> None:
    """Write data as WebDataset shards, with an index and a seeded split."""
    flags = dict(locals())
    from swag_dist.core.store.location import Location
    from swag_dist.training.data.packing import pack_path, show_packed

    packed, columns = pack_path(*_source(source, flags), Location.of(out), terminal())
    show_packed(terminal(), packed, columns, Location.of(out))
    if recipe := "pretrained-head" if packed.spec.suits_backbone else packed.spec.recipe:
        where = shlex.quote(str(Location.of(out)))
        terminal().say(f"Next: swag-dist train {recipe} data.source={where}")


def _source(sources: Sequence[str], flags: Mapping[str, Any]) -> tuple[str, SourceOptions]:
    """The one that says what kind of data it is, and the options with the others. A folder comes first."""
    first, *more = sorted(sources, key=lambda source: not Path(source).expanduser().is_dir())
    given: dict[str, Any] = {
        name: value.value if isinstance(value, StrEnum) else value
        for name, value in flags.items()
        if hasattr(SourceOptions, name) and value is not None
    }
    for name in ("validation_size", "test_size"):
        given[name] = _size(given[name], f"--{name.replace('_', '-')}")
    return first, SourceOptions(tuple(more), **given)


def fit(
    context: typer.Context,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... [key=value ...]",
            help="Any data that pack takes, and then settings such as evaluate.num_samples=10.",
        ),
    ],
    verbose: Verbose = False,
    **options_of_pack: Any,
) -> None:
    """Pack the data, choose its recipe and train: from a file to a model. The same command resumes."""
    from swag_dist.automl.fit import fit_source

    sizes = ("validation_size", "test_size")
    unset = [
        name
        for name in sizes
        if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT"
    ]
    overrides = [
        argument
        for argument in arguments[1:]
        if "=" in argument and not Path(argument).expanduser().exists()
    ]
    sources = [argument for argument in arguments if argument not in overrides]
    with resumable():
        fit_source(*_source(sources, options_of_pack), overrides, terminal(), unset)


_OWN, _OF_PACK = (list(inspect.signature(command).parameters.values()) for command in (fit, pack))
fit.__signature__ = inspect.Signature([*_OWN[:2], *_OF_PACK[2:], _OWN[2]])  # type: ignore[attr-defined]
fit.__annotations__ |= pack.__annotations__
