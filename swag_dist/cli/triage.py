"""`swag-dist select`, `audit` and `monitor`."""

import shlex
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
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

DRIFT_STATUS = 3  # as 1 is an error, and 2 a mistake in the command


@contextmanager
def _working(out: str) -> Iterator[Callable[[int], None]]:
    """Gives the callback for progress, and ends by showing the warnings and naming the files."""
    from swag_dist.core.store.location import Location

    with warnings.catch_warnings(record=True) as caught:
        yield lambda done: terminal().progress("predicting", detail=f"{done:,} examples")
    terminal().end_progress()
    for warning in caught:
        terminal().warn(str(warning.message))
    file = Location.of(out)
    terminal().say(f"Wrote {file}, and the page {PurePosixPath(file.name).stem}.html beside it.")


def select(
    run: RunName,
    source: Input,
    count: Annotated[int, typer.Option(min=1, help="How many examples to choose.")],
    out: TableOut,
    decimal: Decimal = None,
    encoding: Encoding = None,
    method: MethodName = None,
    device: Device = "cpu",
    model: ModelFactory = None,
    trust_code: TrustCode = False,
) -> None:
    """Choose the unlabelled examples that are most worth labelling."""
    import swag_dist

    with _working(out) as progress:
        predictor = swag_dist.Predictor(
            run, method=method, device=device, model=model, trust_code=trust_code
        )
        chosen = swag_dist.select(
            predictor, source, count, out, decimal=decimal, encoding=encoding, progress=progress
        )
    terminal().say(f"Fill in `{chosen.columns[-1]}` for its {len(chosen):,} examples.")
    terminal().say(
        f"Next: swag-dist fit FIRST_DATA {shlex.quote(out)}, with the same options as before"
    )


def audit(
    run: RunName, out: TableOut, device: Device = "cpu", trust_code: TrustCode = False
) -> None:
    """Rank the run's own examples by how likely their label is wrong."""
    import swag_dist

    with _working(out) as progress:
        ranked = swag_dist.audit(run, out, device=device, trust_code=trust_code, progress=progress)
    terminal().say(
        f"{ranked['suspect'].sum():,} of {len(ranked):,} labels are suspect. The likeliest mistakes come first:"
    )
    first = ranked[:5].drop(columns="suspect")
    cells = [
        [f"{value:.4g}" if isinstance(value, float) else str(value) for value in row]
        for row in first.itertuples(index=False)
    ]
    terminal().table(list(first), cells)


def monitor(
    run: RunName,
    source: Input,
    out: Annotated[str, typer.Option(help="A .json file.")],
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also judge each period of this column.")
    ] = None,
    fail_on_drift: Annotated[
        bool,
        typer.Option(
            "--fail-on-drift", help=f"Exit with the status {DRIFT_STATUS} if there is drift."
        ),
    ] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    method: MethodName = None,
    device: Device = "cpu",
    model: ModelFactory = None,
    trust_code: TrustCode = False,
) -> None:
    """Say whether unlabelled data has drifted, and how well the model is likely to be doing on it."""
    import swag_dist

    with _working(out) as progress:
        predictor = swag_dist.Predictor(
            run, method=method, device=device, model=model, trust_code=trust_code
        )
        found = swag_dist.monitor(
            predictor, source, out, time=time, decimal=decimal, encoding=encoding, progress=progress
        )
    terminal().explain(found["sentence"], "bold")
    if fail_on_drift and found["drift"]:
        raise typer.Exit(DRIFT_STATUS)
