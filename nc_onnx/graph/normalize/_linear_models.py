"""Take the weights of scikit-learn's linear models out of their nodes' attributes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.edits import Rewriter, set_attributes
from nc_onnx.graph.traversal import all_nodes
from nc_onnx.graph.values import ML_DOMAIN, attribute, graph_of


def expose_coefficients(rewriter: Rewriter) -> None:
    """A MatMul gives the scores. The node stays, with an identity matrix, for all that follows."""
    for node in all_nodes(rewriter.model):
        if node.domain != ML_DOMAIN or node.op_type not in ("LinearClassifier", "LinearRegressor"):
            continue
        scores = attribute(node, "targets", len(attribute(node, "intercepts", ())) or 1)
        if node.op_type == "LinearClassifier" and "intercepts" not in node.attributes:
            continue  # nothing else tells how many rows the coefficients have
        flat = np.array(attribute(node, "coefficients", ()), np.float32)
        source = node.inputs[0]
        # With fewer features, the identity matrix would take more than the integers save.
        if source is None or flat.size % scores or flat.size <= 2 * scores**2:
            continue
        if source.dtype != ir.DataType.FLOAT:
            source = rewriter.before(node, "Cast", [source], to=int(ir.DataType.FLOAT))
        stem = f"{node.name}_coefficients"
        matrix = flat.reshape(scores, -1).T
        weight = rewriter.constant(graph_of(node), stem, matrix)
        node.replace_input_with(0, rewriter.before(node, "MatMul", [source, weight]))
        set_attributes(node, coefficients=np.eye(scores).ravel().tolist())
