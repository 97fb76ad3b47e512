"""`swag-dist export`: writes the graph only once onnxruntime and `Predictor` agree on it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from numpy.typing import NDArray
from onnx import TensorProto

from swag_dist.core.store.location import Location
from swag_dist.core.store.registry import pinned
from swag_dist.errors import SwagError, UsageError
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.service.serving.graph import build_graph
from swag_dist.terminal import Terminal
from swag_dist.training.data.examples import Examples, select
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.classification import set_column

TOLERANCE, _CHECKED_EXAMPLES = 1e-4, 16


def as_columns(outputs: Examples, spec: Spec) -> dict[str, NDArray[Any]]:
    """A graph's outputs as `predict` writes them."""
    names, columns = spec.classes or spec.labels or [], dict[str, NDArray[Any]]()
    for title, values in outputs.items():
        name = title.removeprefix("output_")
        if name == "probabilities":
            columns |= {f"probability_{label}": p for label, p in zip(names, values.T, strict=True)}
        else:
            columns[name] = set_column(names, values) if values.ndim == 2 else values
    return columns


def _largest_difference(columns: Examples, expected: pd.DataFrame) -> float:
    """In units of each column's largest value, where that is above 1. It raises above the tolerance."""
    largest = 0.0
    for name, values in columns.items():
        wanted = expected[name].to_numpy()
        if values.dtype.kind == "f":
            difference = np.abs(values - wanted).max() / max(1, np.abs(wanted).max())
        else:
            difference = (values != wanted).mean()
        if not difference <= TOLERANCE:
            raise SwagError(
                f"The graph's {name} differs from Predictor's by {difference:.2g}, so nothing was written. "
                "The model may choose its path by its inputs' values."
            )
        largest = max(largest, float(difference))
    return largest


def _checked(content: bytes, predictor: Predictor) -> float:
    """On made-up examples, in batches of other sizes than the graph was traced with."""
    given, examples = predictor.spec.made_up(_CHECKED_EXAMPLES, np.random.default_rng(1))
    expected, differences = predictor.predict_block(examples), []
    onnxruntime.set_default_logger_severity(4)
    batches = slice(None), slice(1)
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        results = [session.run(None, select(given, rows)) for rows in batches]
    except Exception as error:  # onnxruntime's have no base of their own
        raise SwagError(
            f"onnxruntime can't run the graph, so nothing was written: {error}"
        ) from None
    for rows, result in zip(batches, results, strict=True):
        outputs = dict(zip((output.name for output in session.get_outputs()), result, strict=True))
        differences.append(_largest_difference(as_columns(outputs, predictor.spec), expected[rows]))
    return max(differences)


def export_run(
    run: str, out: Path, terminal: Terminal, *, method: str | None, **options: Any
) -> None:
    """Write a run as an ONNX graph, if that agrees with `Predictor`. `options` are its `model` and `trust_code`."""
    if out.exists() and b"swag-dist" not in Location.of(out).stream(lambda file: file.read(64)):
        raise UsageError(f"{out} exists, and isn't an earlier export. Name another --out.")
    opened = StoredModel(run := pinned(run), device="cpu", **options)
    if opened.spec.places > 1:
        raise UsageError(
            f"A run of the task {opened.spec.task} can't be exported. Use swag-dist serve."
        )
    if opened.spec.sample_transform:
        raise UsageError(
            f"An ONNX graph can't hold {opened.spec.sample_transform}, this run's data.transform."
        )
    opened.spec.graph_inputs()  # which raises for inputs that a graph can't take
    method = method or opened.record.default
    terminal.progress("building the graph")
    model, classes = build_graph(opened, method), opened.spec.classes or opened.spec.labels
    if classes:
        model.metadata_props.add(key="classes", value=json.dumps(classes))
    content = model.SerializeToString()
    terminal.progress("checking it")
    predictor = Predictor(run, method=method, **options)
    difference = _checked(content, predictor)
    Location.of(out).write_bytes(content)
    terminal.end_progress()
    for caveat in predictor.caveats:
        terminal.warn(caveat)
    terminal.say(
        f"Wrote {method} to {out}, {len(content) / 1e6:,.1f} MB. It agrees with Predictor to {difference:.0e}."
    )
    for title, values in (("Inputs", model.graph.input), ("Outputs", model.graph.output)):
        terminal.explain(f"{title:8} {', '.join(map(_described, values))}")


def _described(value: Any) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{value.name} {TensorProto.DataType.Name(tensor.elem_type).lower()}[{shape}]"
