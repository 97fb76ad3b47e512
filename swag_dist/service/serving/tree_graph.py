"""Turns LightGBM's trees into one node of an ONNX graph."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import helper

from swag_dist.inference.ensembles.trees import Trees


def _rounded_down(threshold: float) -> float:
    """Return the largest float32 that isn't above it, which splits float32 inputs just as it does."""
    rounded = np.float32(threshold)
    return float(rounded if float(rounded) <= threshold else np.nextafter(rounded, -np.inf))


def _add_tree(table: dict[str, list[Any]], root: dict[str, Any], tree: int, score: int) -> None:
    """Append a tree's nodes to the attributes in `table`. Its leaves add to the output's column `score`."""
    nodes = [root]
    for index, node in enumerate(nodes):  # which grows by each branch's children
        row = {"nodes_treeids": tree, "nodes_nodeids": index, "nodes_modes": "LEAF"}
        row |= {"nodes_featureids": 0, "nodes_values": 0.0}
        row |= {"nodes_truenodeids": 0, "nodes_falsenodeids": 0}
        if "leaf_value" in node:
            row |= {"target_treeids": tree, "target_nodeids": index, "target_ids": score}
            row["target_weights"] = float(node["leaf_value"])
        else:
            row |= {"nodes_modes": "BRANCH_LEQ", "nodes_featureids": node["split_feature"]}
            row |= {"nodes_truenodeids": len(nodes), "nodes_falsenodeids": len(nodes) + 1}
            row["nodes_values"] = _rounded_down(node["threshold"])
            nodes += [node["left_child"], node["right_child"]]
        for name, value in row.items():
            table[name].append(value)


def trees_node(trees: Trees, inputs: str, scores: str) -> Any:
    """Make the node that computes `Trees.scores`, in float32, from the value named `inputs` (n, features)."""
    table, count, columns = defaultdict[str, list[Any]](list), 0, 0
    for booster in trees.boosters:
        width = booster.num_model_per_iteration()  # the classes take turns
        for index, tree in enumerate(booster.dump_model()["tree_info"]):
            _add_tree(table, tree["tree_structure"], count, columns + index % width)
            count += 1
        columns += width
    return helper.make_node(
        "TreeEnsembleRegressor", [inputs], [scores], domain="ai.onnx.ml", n_targets=columns, **table
    )
