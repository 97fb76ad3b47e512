"""Arguments that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Annotated

import typer

from swag_dist.terminal import Terminal


@cache
def terminal() -> Terminal:
    """Return the terminal that commands print to."""
    return Terminal()


def _set_verbose(verbose: bool) -> bool:
    terminal().verbose = verbose
    return verbose


ConfigName = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or an example's name.")
]
RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run's folder, its s3:// URI, models:/NAME@alias or runs:/ID."
    ),
]
Input = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="A table, an image or a folder of them, arrays, packed data, or a module:function that gives a Dataset.",
    ),
]
TableOut = Annotated[str, typer.Option(help="A .parquet or .csv file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value ...]", help="Settings, such as evaluate.num_samples=10."),
]
Address = Annotated[
    str | None,
    typer.Option(
        help="The Ray dashboard's URL, such as http://HEAD:8265; by default RAY_API_SERVER_ADDRESS."
    ),
]
Decimal = Annotated[
    str | None, typer.Option(help="A table's decimal separator, . or , where it is in doubt.")
]
Encoding = Annotated[
    str | None, typer.Option(help="A table's encoding, such as cp1250, if it is guessed wrongly.")
]
ModelFactory = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION", help="Builds the model of a folder that `calibrate` wrote."
    ),
]
MethodName = Annotated[
    str | None,
    typer.Option(help="A row of the run's results. By default, the one that the run chose."),
]
Device = Annotated[str, typer.Option(help="cpu or cuda.")]
NoRay = Annotated[bool, typer.Option("--no-ray", help="Work in this process, or under torchrun.")]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose",
        help="Show every method's results, Ray's log and what workers print.",
        callback=_set_verbose,
    ),
]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the code of a model or task that isn't built in.")
]


@contextmanager
def resumable() -> Iterator[None]:
    """On Ctrl-C, say that the same command resumes, and exit with status 130."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):  # Ray turns signals into SystemExit
        terminal().fail("Interrupted. The same command resumes.")
        raise typer.Exit(130) from None
