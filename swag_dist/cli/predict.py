"""`swag-dist predict`."""

from typing import Annotated

import typer

from swag_dist.cli.options import (
    Decimal,
    Device,
    Encoding,
    Input,
    MethodName,
    ModelFactory,
    RunName,
    TableOut,
    TrustCode,
    terminal,
)


def predict(
    run: RunName,
    source: Input,
    out: TableOut,
    method: MethodName = None,
    split: Annotated[
        str, typer.Option(help="The split to predict, if INPUT has several.")
    ] = "test",
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. Repeatable.")
    ] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    workers: Annotated[
        int,
        typer.Option(
            min=0,
            help="Spread the work over this many Ray actors, and a sharded run's model too if it "
            "exceeds --memory-mb.",
        ),
    ] = 0,
    wait_seconds: Annotated[
        float,
        typer.Option(min=0, help="How long to wait for a cluster to have room for --workers."),
    ] = 300,
    device: Device = "cpu",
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
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that isn't earlier predictions.")
    ] = False,
    quantile: Annotated[
        list[float] | None,
        typer.Option(help="Add the column quantile_Q, for a Q such as 0.9. Repeatable."),
    ] = None,
    model: ModelFactory = None,
    trust_code: TrustCode = False,
) -> None:
    """Predict with uncertainty. It needs neither the training data nor Ray."""
    from swag_dist.service.jobs.predict import predict_to_file
    from swag_dist.training.data.options import InputOptions

    options = InputOptions(
        split,
        list(dict.fromkeys(keep or ())),
        decimal,
        encoding=encoding,
        warn=terminal().warn,
    )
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
        overwrite=overwrite,
        model=model,
        quantiles=quantile or (),
        trust_code=trust_code,
    )
