"""The commands that put a model to work elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

from swag_dist.cli.options import (
    Device,
    MethodName,
    ModelFactory,
    RunName,
    TrustCode,
    Verbose,
    terminal,
)
from swag_dist.errors import require_extra


def serve(
    run: RunName,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    replicas: Annotated[int, typer.Option(min=1, help="Copies of the model.")] = 1,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a token in SWAG_DIST_TOKEN.")
    ] = "127.0.0.1",
    method: MethodName = None,
    device: Device = "cpu",
    trust_code: TrustCode = False,
    verbose: Verbose = False,
) -> None:
    """Answer POST /predict, with replicas on Ray Serve: here, or on the cluster in RAY_ADDRESS."""
    require_extra("serve", "uvloop", "httptools", "fastapi")
    from swag_dist.service.jobs.serve import serve_run
    from swag_dist.service.serving.replica import ServeOptions

    options = ServeOptions(
        run=run, replicas=replicas, method=method, device=device, trust_code=trust_code
    )
    serve_run(options, host, port, terminal(), verbose)


def export(
    run: RunName,
    out: Annotated[Path, typer.Option(help="A .onnx file.")],
    method: MethodName = None,
    model: ModelFactory = None,
    trust_code: TrustCode = False,
) -> None:
    """Write the draws, their averaging and the calibration as one ONNX graph, and check it."""
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    from swag_dist.service.serving.export import export_run

    export_run(run, out, terminal(), method=method, model=model, trust_code=trust_code)
