"""The commands that put a model to work elsewhere."""

import os
from pathlib import Path
from typing import Annotated, Any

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
from swag_dist.errors import UsageError, require_extra


def serve(
    run: RunName,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    replicas: Annotated[int, typer.Option(min=1, help="Copies of the model.")] = 1,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a token in SWAG_DIST_TOKEN.")
    ] = "127.0.0.1",
    method: MethodName = None,
    device: Device = "cpu",
    model: ModelFactory = None,
    trust_code: TrustCode = False,
    verbose: Verbose = False,
) -> None:
    """Answer POST /predict, with replicas on Ray Serve: here, or on the cluster in RAY_ADDRESS."""
    require_extra("serve", "uvloop", "httptools", "fastapi")
    from swag_dist.service.jobs.serve import serve_run
    from swag_dist.service.serving.replica import ServeOptions

    options = ServeOptions(
        run=run,
        replicas=replicas,
        method=method,
        device=device,
        trust_code=trust_code,
        model=model,
        code=os.getcwd() if model else None,
    )
    serve_run(options, host, port, terminal(), verbose)


def export(
    run: RunName,
    out: Annotated[
        str,
        typer.Option(
            help="FILE.safetensors for the SWA weights, FOLDER/ for those of a Hugging Face model, or FILE.onnx for "
            "the whole calibrated predictor."
        ),
    ],
    draws: Annotated[int, typer.Option(min=0, help="Also write the weights of so many draws.")] = 0,
    method: MethodName = None,
    model: ModelFactory = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a run's weights, or its whole predictor as an ONNX graph, for use without swag_dist."""
    path, suffix = Path(out).expanduser(), Path(out).suffix.lower()
    options: dict[str, Any] = {"method": method, "model": model, "trust_code": trust_code}
    if "://" in out:
        raise UsageError("--out should be a path on this machine.")
    if (as_folder := out.endswith("/") or path.is_dir()) or suffix == ".safetensors":
        from swag_dist.service.serving.weights import export_weights

        export_weights(run, path, terminal(), as_folder=as_folder, draws=draws, **options)
        return
    if suffix != ".onnx":
        raise UsageError(f"--out should end in .safetensors, .onnx or /, unlike {path.name}.")
    if draws:
        raise UsageError("An ONNX graph holds all of its method's draws, so it takes no --draws.")
    require_extra("onnx", "onnx", "onnxruntime", "onnxscript")
    from swag_dist.service.serving.export import export_run

    export_run(run, path, terminal(), **options)
