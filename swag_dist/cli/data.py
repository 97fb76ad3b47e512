"""The commands that read users' files."""

from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from swag_dist.cli.options import Decimal, RunName, TrustCode, terminal
from swag_dist.errors import UsageError, listing


class TaskName(StrEnum):
    """The tasks that `pack --task` takes."""

    classification = "classification"
    regression = "regression"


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
        str,
        typer.Argument(
            help="An image folder, a CSV, TSV or Parquet table, NumPy arrays, or a built-in name."
        ),
    ],
    out: Annotated[str, typer.Option(help="A new folder or s3:// URI.")],
    target: Annotated[str | None, typer.Option(help="The column or array to predict.")] = None,
    test: Annotated[
        str | None, typer.Option(help="The test examples, in the form of SOURCE.")
    ] = None,
    validation_size: Annotated[
        str, typer.Option(help="The fraction or number of examples to calibrate on.")
    ] = "0.1",
    test_size: Annotated[
        str, typer.Option(help="The same for the test set, if none is given.")
    ] = "0.1",
    task: Annotated[
        TaskName | None, typer.Option(help="By default it is guessed from the target.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeatable.")
    ] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(help="A column of categories. Repeatable.")
    ] = None,
    decimal: Decimal = None,
    folder: Annotated[str | None, typer.Option(help="Where a built-in set's files are.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds which examples are held out.")] = 0,
) -> None:
    """Write data as WebDataset shards, with an index and a seeded split."""
    from swag_dist.data import packing
    from swag_dist.data.sources.choose import SourceOptions, open_source
    from swag_dist.store.location import Location

    sizes = _size(validation_size, "--validation-size"), _size(test_size, "--test-size")
    place = Location.of(out)
    packing.check_unused(place)
    options = SourceOptions(
        test, target, task and task.value, drop or [], categorical or [], decimal, folder, seed
    )
    raw = open_source(source, options, partial(terminal().progress, "checking"))
    packed = packing.pack(
        raw,
        place,
        validation=sizes[0],
        test=sizes[1],
        seed=seed,
        progress=partial(terminal().progress, "packing"),
    )
    terminal().end_progress()
    spec = packed.spec
    counts = ", ".join(f"{shards.examples:,} {name}" for name, shards in packed.splits.items())
    terminal().say(f"Packed {counts} examples to {place}")
    if spec.columns:
        kinds = (
            c.name + (f" ({len(c.categories)} categories)" if c.categories else "")
            for c in spec.columns
        )
        terminal().say(f"Inputs: {listing(kinds, 30)}")
    else:
        terminal().say(
            f"Inputs: {listing(f'{n} {f.dtype}{f.shape}' for n, f in spec.inputs.items())}"
        )
    if spec.classes:
        terminal().say(
            f"Classification of {spec.target}, {len(spec.classes)} classes: {listing(spec.classes, 12)}"
        )
    else:
        terminal().say(
            f"Regression of {spec.target}, mean {spec.target_mean:.6g}, spread {spec.target_std:.6g}"
        )
    for warning in packed.warnings:
        terminal().warn(warning)


def predict(
    run: RunName,
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A table, an image or a folder of them, arrays, or packed data."
        ),
    ],
    out: Annotated[str, typer.Option(help="A .parquet or .csv file.")],
    method: Annotated[
        str | None,
        typer.Option(help="A row of the run's results. By default, the calibrated SWAG."),
    ] = None,
    split: Annotated[
        str, typer.Option(help="The split to predict, if INPUT is packed data.")
    ] = "test",
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.")
    ] = None,
    decimal: Decimal = None,
    workers: Annotated[
        int, typer.Option(min=0, help="Spread the work over this many Ray Data actors.")
    ] = 0,
    wait_seconds: Annotated[
        float,
        typer.Option(min=0, help="How long to wait for a cluster to have room for --workers."),
    ] = 300,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Add the column `review`, so that at most this share of the other rows is wrong. "
            "For regression it is a distance in the target's units.",
        ),
    ] = None,
    memory_mb: Annotated[
        float | None,
        typer.Option(min=0, help="The memory that may hold the draws; by default a quarter."),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Predict with uncertainty. It needs neither the training data nor Ray."""
    from swag_dist.jobs.predict import predict_to_file
    from swag_dist.prediction.inputs import InputOptions

    options = InputOptions(split, keep or [], decimal)
    predict_to_file(
        run,
        source,
        out,
        options,
        terminal(),
        method=method,
        workers=workers,
        wait_seconds=wait_seconds,
        device=device,
        max_error=max_error,
        memory_mb=memory_mb,
        trust_code=trust_code,
    )
