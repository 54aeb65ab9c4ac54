"""What onnxruntime makes of a model."""

from collections import Counter

from nc_onnx.runtime.kernels import optimized_graph


def optimized_op_types(model):
    """Count the operators of an `onnx_ir.Model` after onnxruntime's fusions, subgraphs included."""
    return Counter(node.op_type for node in optimized_graph(model).all_nodes())
