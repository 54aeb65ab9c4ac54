"""An x86 processor without VNNI, on any machine.

Its kernels add neighbouring uint8 x int8 products in int16, which saturates. In onnxruntime, uint8
weights, the option `session.x64quantprecision`, and leaving Q/DQ pairs unfused each avoid that.
"""

from __future__ import annotations

import contextlib

import onnx
import onnxruntime as ort
from onnx.helper import make_node

_PRODUCT = """
<domain: "emulated", opset_import: ["": {opset}]>
Product <shift> (a, b, a_zero) => (y) {{
    one = Constant<value_ints = [1]>()   pair = Constant<value_ints = [-1, 2]>()
    first = Constant<value_ints = [0]>()   second = Constant<value_ints = [2]>()
    high = Constant<value_float = 32767.0>()   low = Constant<value_float = -32768.0>()
    rows = Shape<end = 1>(a)   columns = Shape<start = 1>(b)
    a_shape = Concat<axis = 0>(rows, pair, one)   b_shape = Concat<axis = 0>(pair, columns)
    moved = Constant<value_float: float = @shift>()   bf = Cast<to = 1>(b)
    ac = Cast<to = 1>(a)   af = Add(ac, moved)   zc = Cast<to = 1>(a_zero)   zf = Add(zc, moved)
    a2 = Reshape(af, a_shape)   b2 = Reshape(bf, b_shape)   products = Mul(a2, b2)
    pairs = ReduceSum<keepdims = 0>(products, second)   kept = Clip(pairs, low, high)
    sums = ReduceSum<keepdims = 0>(kept, one)
    totals = ReduceSum(bf, first)   offset = Mul(totals, zf)   y = Sub(sums, offset)
}}"""


def _saturate(model: onnx.ModelProto) -> None:
    """Rewrite each product of matrices that onnxruntime would give to a uint8 x int8 kernel."""
    signed = {t.name for t in model.graph.initializer if t.data_type == t.INT8}
    producers = {name: node for node in model.graph.node for name in node.output}
    nodes = []
    for node in model.graph.node:
        a, b = (producers.get(name) for name in [*node.input, "", ""][:2])
        is_fused = all(p is not None and p.op_type == "DequantizeLinear" for p in (a, b))
        if node.op_type == "MatMul" and is_fused and b.input[0] in signed:
            y = node.output[0]
            operands = [a.input[0], b.input[0], a.input[2]]
            shift = 128.0 * (a.input[2] in signed)  # onnxruntime makes int8 activations unsigned
            nodes += [
                make_node("Product", operands, [f"{y}:sums"], domain="emulated", shift=shift),
                make_node("Mul", [f"{y}:sums", a.input[1]], [f"{y}:scaled"]),
                make_node("Mul", [f"{y}:scaled", b.input[1]], [y]),
            ]
        else:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    (opset,) = (entry.version for entry in model.opset_import if entry.domain == "")
    model.functions.append(onnx.parser.parse_function(_PRODUCT.format(opset=opset)))
    model.opset_import.append(onnx.helper.make_opsetid("emulated", 1))


def _is_exact(options: ort.SessionOptions) -> bool:
    with contextlib.suppress(RuntimeError):
        if options.get_session_config_entry("session.x64quantprecision") == "1":
            return True
    level = int(options.graph_optimization_level)
    return level < int(ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)


def without_vnni(monkeypatch) -> None:
    """For the rest of a test, static MatMuls saturate as they do on such a processor."""

    class Session(ort.InferenceSession):
        def __init__(self, content, options, *arguments, **keywords):
            if isinstance(content, bytes) and not _is_exact(options):
                model = onnx.load_from_string(content)
                _saturate(model)
                content = model.SerializeToString()
            super().__init__(content, options, *arguments, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", Session)
