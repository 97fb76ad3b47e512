"""Builds the ONNX graph of a stored method.

torch exports two small graphs: one member, whose varying weights are inputs, and the calibration.
The member's nodes that depend on those weights are then repeated for each draw. So what the draws
share, such as a frozen backbone, is computed and stored once. Any trees are one node, whose scores the
calibration mixes in.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.inference.calibration.temperature import Temperature
from swag_dist.inference.ensembles.cascade import Cascade
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.inference.ensembles.stacked import NotKeptError, keep_members
from swag_dist.inference.ensembles.trees import Blend, Trees
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.service.serving.tree_graph import trees_node
from swag_dist.training.config.sections.data import AugmentConfig
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.examples import Examples
from swag_dist.training.tasks.base import Task

_OPSET, _MOST_BYTES = 20, 2**31 - 2**24  # a protobuf's limit, with room for the nodes
_MEMBER, _CALIBRATION, _TRACED_EXAMPLES = "member/", "calibration/", 3


class _Traced(nn.Module):
    """A function of tensors. The `modules` that it calls keep their weights in the graph."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], *modules: nn.Module) -> None:
        super().__init__()
        self._function, self.parts = function, nn.ModuleList(modules)

    def forward(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._function(*tensors)


class _Called(nn.Module):
    """The task's call of the model, so that the task gets the real module with a member's weights."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self._task, self.model = task, model

    def forward(self, batch: Batch) -> Any:
        return self._task.forward(self.model, batch)


def _exported(module: nn.Module, inputs: list[Tensor], axes: list[Any], prefix: str) -> Any:
    """`axes` are those of each input that may have any length."""
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    shapes = [dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC) for free_axes in axes]
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (inputs,),
                dynamic_shapes=(shapes,),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        raise UsageError(f"The model can't be exported: {reason}") from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # they hold tracebacks, with this machine's paths
        del node.metadata_props[:]
    return compose.add_prefix(model, prefix, inplace=True)


def _parts(ensemble: Ensemble) -> tuple[Ensemble | None, Trees | None, float]:
    """Return a method's network and its trees, either of which it may lack, and the trees' weight."""
    if isinstance(ensemble, Blend):
        return ensemble.network, cast(Trees, ensemble.trees), ensemble.trees_weight
    return (None, ensemble, 1) if isinstance(ensemble, Trees) else (ensemble, None, 0)


def _member(
    run: StoredModel, varying: Sequence[str], has_network: bool, has_trees: bool
) -> _Traced:
    """Map the graph's inputs and a member's weights to its statistics, the trees' inputs, and `unseen`.

    Each of the three is left out if the run or the method lacks it.
    """
    spec, task, model, cpu = run.spec, run.task, run.model, torch.device("cpu")
    names, limits = list(spec.graph_inputs()), spec.limits()
    normalise = task.spec.transform(cpu, AugmentConfig())
    encoders = [run.embedder.encoder] if run.record.backbone else []
    before_encoder = spec.transform(cpu, AugmentConfig())

    called = _Called(task, model)

    def statistics(*tensors: Tensor) -> list[Tensor]:
        weights = dict(zip(map("model.{}".format, varying), tensors[len(names) :], strict=True))
        batch, unseen = spec.from_graph(dict(zip(names, tensors, strict=False)))
        if limits is not None and batch["x"].ndim == 2:
            low, high = (torch.tensor(limit.tolist(), dtype=torch.float64) for limit in limits)
            is_far = ((batch["x"] < low) | (batch["x"] > high)).any(1)
            unseen = is_far if unseen is None else unseen | is_far
        for encoder in encoders:
            batch = {"x": encoder(**before_encoder(batch, None))}

        batch, found = normalise(batch, None), []
        if has_network:
            output = torch.func.functional_call(called, weights, (batch,))
            found.append(task.statistics(output).double())
        if has_trees:
            found.append(batch["x"].flatten(1).float())
        return found if unseen is None else [*found, unseen]

    return _Traced(statistics, model, *encoders)


def _calibrated(run: StoredModel, method: str, *predicted: Tensor) -> dict[str, Tensor]:
    """Compute the graph's outputs from the network's mean statistics and then the trees' scores, where it has them."""
    task, record, conformal = run.task_of(method), run.method(method), run.conformal(method)
    averaged, (network, trees, weight) = predicted[0], _parts(run.ensemble(method))
    if trees:
        of_trees = trees.statistics(task, predicted[-1].double())
        averaged = averaged + weight * (of_trees - averaged) if network else of_trees
    averaged = Temperature.of(record).apply(task, averaged)
    if conformal is None or conformal.kind == "marginal":
        outputs = task.exported(averaged, conformal.threshold if conformal else None)
    else:
        outputs = task.exported(averaged, None) | {"conformal_set": conformal.class_sets(averaged)}
    if parts := task.uncertainty(averaged):
        outputs["total_uncertainty"] = parts[0] + parts[1]
        if record.splits_uncertainty:
            outputs |= {"data_uncertainty": parts[0], "model_uncertainty": parts[1]}
    return outputs


def _varying(
    run: StoredModel, method: str, ensemble: Ensemble, probe: Batch
) -> tuple[dict[str, Tensor], Tensor]:
    """The members' tensors that differ, stacked, and their average for the `probe`."""
    if isinstance(ensemble, Cascade):
        raise UsageError(
            f"{method} can't be exported, as each example takes its own number of passes."
        )
    try:
        (kept,) = keep_members([ensemble], _MOST_BYTES, run.record.batch_size)
    except NotKeptError as reason:
        raise UsageError(f"{method} can't be exported. {reason.cause}. Try --method swa.") from None
    averaged = Scorer(run.task).average(kept, [Block(lambda: [probe])])[0]
    return kept.varying, averaged


def _repeated(graph: Any, stacks: Mapping[str, Tensor]) -> tuple[list[Any], list[Any], str]:
    """The nodes and the new constants of all members, and the name of their mean statistics."""
    statistics, varies, shared, per_member = graph.output[0].name, set(stacks), [], []
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise UsageError(
                f"The model can't be exported, as it has the control flow {node.op_type}."
            )
        if varies.isdisjoint(node.input):
            shared.append(node)
        else:
            per_member.append(node)
            varies.update(node.output)
    if statistics not in varies:
        return shared, [], statistics
    members, constants = range(len(next(iter(stacks.values())))), []
    for member in members:
        constants += [
            numpy_helper.from_array(stack[member].numpy(), f"{name}/{member}")
            for name, stack in stacks.items()
        ]
        for node in per_member:
            shared.append(copy := helper.make_node(node.op_type, [], [], domain=node.domain))
            copy.attribute.extend(node.attribute)
            copy.input.extend(f"{name}/{member}" if name in varies else name for name in node.input)
            copy.output.extend(name and f"{name}/{member}" for name in node.output)
    constants.append(numpy_helper.from_array(np.array(len(members), np.float64), "members/count"))
    shared.append(
        helper.make_node(
            "Sum", [f"{statistics}/{member_index}" for member_index in members], ["members/sum"]
        )
    )
    shared.append(helper.make_node("Div", ["members/sum", "members/count"], ["members/mean"]))
    return shared, constants, "members/mean"


def _entries(run: StoredModel, graph: Any) -> tuple[list[Any], list[Any]]:
    """The inputs under their own names, and the nodes that hand them to the member's `graph`."""
    inputs, nodes = [], []
    for (name, graph_input), inner in zip(
        run.spec.graph_inputs().items(), graph.input, strict=False
    ):
        shape = ["batch", *("tokens" if size < 0 else size for size in graph_input.shape)]
        kind = (
            TensorProto.STRING
            if graph_input.codes is not None
            else inner.type.tensor_type.elem_type
        )
        inputs.append(helper.make_tensor_value_info(name, kind, shape))
        if graph_input.codes is None:
            nodes.append(helper.make_node("Identity", [name], [inner.name]))
        else:
            codes = {
                "keys_strings": list(graph_input.codes),
                "values_int64s": list(graph_input.codes.values()),
            }
            nodes.append(
                helper.make_node("LabelEncoder", [name], [inner.name], domain="ai.onnx.ml", **codes)
            )
    return inputs, nodes


def _traced_inputs(run: StoredModel, given: Examples) -> tuple[list[Tensor], list[list[int]]]:
    tensors, axes = [], []
    for name, graph_input in run.spec.graph_inputs().items():
        values = given[name]
        if graph_input.codes is not None:
            values = np.array([graph_input.codes.get(word, -1) for word in values])
        tensors.append(torch.tensor(values))
        axes.append([0, *(axis for axis, size in enumerate(graph_input.shape, 1) if size < 0)])
    return tensors, axes


def build_graph(run: StoredModel, method: str) -> Any:
    """Build the `onnx.ModelProto` of a stored method."""
    run.spec.graph_inputs()  # which refuses those that a graph can't take
    given, examples = run.spec.made_up(_TRACED_EXAMPLES, np.random.default_rng(0))
    probe = run.batch(run.taken(examples, list(run.spec.inputs)))
    (network, trees, _), stacks, predicted = _parts(run.ensemble(method)), dict[str, Tensor](), []
    if network:
        stacks, averaged = _varying(run, method, network, probe)
        predicted.append(averaged)
    if trees:
        predicted.append(trees.scores(probe["x"].flatten(1).float().numpy()).float())
    names = list(_calibrated(run, method, *predicted))
    tensors, axes = _traced_inputs(run, given)
    weights = [stack[0].clone() for stack in stacks.values()]
    traced = _member(run, list(stacks), bool(network), bool(trees))
    member = _exported(traced, tensors + weights, axes + [[]] * len(weights), _MEMBER)
    calibrating = _Traced(lambda *parts: list(_calibrated(run, method, *parts).values()))
    calibration = _exported(calibrating, predicted, [[0]] * len(predicted), _CALIBRATION).graph

    inputs, nodes = _entries(run, member.graph)
    places = [weight.name for weight in member.graph.input[len(tensors) :]]
    repeated, constants, mean = _repeated(
        member.graph, dict(zip(places, stacks.values(), strict=True))
    )
    nodes += repeated
    if network:
        nodes.append(helper.make_node("Identity", [mean], [calibration.input[0].name]))
    if trees:
        features = member.graph.output[len(predicted) - 1].name
        nodes.append(trees_node(trees, features, calibration.input[-1].name))
    nodes += calibration.node
    constants += [*member.graph.initializer, *calibration.initializer]
    outputs = []
    for name, inner in zip(
        [*names, "unseen"],
        [*calibration.output, *member.graph.output[len(predicted) :]],
        strict=False,
    ):
        kind, shape = (
            inner.type.tensor_type.elem_type,
            [axis.dim_value for axis in inner.type.tensor_type.shape.dim[1:]],
        )
        title = f"output_{name}" if name in given else name  # a column may be named `mean`
        if name == "label":
            classes = np.array(run.spec.classes, object)
            constants.append(numpy_helper.from_array(classes, f"{_CALIBRATION}classes"))
            nodes.append(helper.make_node("Gather", [constants[-1].name, inner.name], [title]))
            kind = TensorProto.STRING
        else:
            nodes.append(helper.make_node("Identity", [inner.name], [title]))
        outputs.append(helper.make_tensor_value_info(title, kind, ["batch", *shape]))
    if (size := sum(constant.ByteSize() for constant in constants)) > _MOST_BYTES:
        raise UsageError(
            f"{method} has {size / 1e9:.1f} GB of weights, and an ONNX file holds 2. Try --method swa."
        )
    graph = helper.make_graph(nodes, method, inputs, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=member.ir_version, producer_name="swag-dist"
    )
