"""A decoder in the form that onnxruntime-genai's model builder writes."""

import numpy as np
import onnx
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from tests.models.builder import GraphBuilder, run, value

HEAD = 16


def built_decoder(
    dtype=np.float32,
    *,
    tied=True,
    centred=False,
    packed=True,
    layers=2,
    vocabulary=1024,
    width=64,
    head_size="kv_cache_dim",
):
    """GroupQueryAttention, fused skip norms, and a transposed table.

    `centred` norms have a shift and a bias. A few channels of the stream are outliers.
    Unless `packed`, the queries, keys and values each have a layer of their own.
    """
    g, real = GraphBuilder(), np_dtype_to_tensor_dtype(np.dtype(dtype))
    loud = np.where(np.arange(width) % 29 == 3, 12, 1)

    def linear(x, name, rows, columns):
        weight = g.const(f"{name}_w", g.matrix(rows, columns), dtype)
        return g.op("MatMul", [x, weight], name, name=name)

    def fused(op_type, inputs, outputs, **attributes):
        name = outputs[0]
        g.nodes.append(
            make_node(op_type, inputs, outputs, name, None, "com.microsoft", **attributes)
        )

    def gain(name):
        return g.const(f"{name}_gain", np.exp(g.normal(width, std=0.5)), dtype)

    def skip_norm(name, stream, update, is_last=False):
        extra = [g.const(f"{name}_{n}", g.normal(width, std=0.1), dtype) for n in "sb" * centred]
        outputs = [name] if is_last else [name, "", "", f"{name}_sum"]
        op_type = "SkipLayerNormalization" if centred else "SkipSimplifiedLayerNormalization"
        fused(op_type, [stream, update, gain(name), *extra], outputs, epsilon=1e-5)
        return name, f"{name}_sum"

    one = g.const("one", [1], np.int64)
    count = g.op("ReduceSum", ["attention_mask", one], "count", keepdims=0)
    last = g.op("Cast", [g.op("Sub", [count, one], "last64")], "last", to=onnx.TensorProto.INT32)
    shape = g.op("Shape", ["attention_mask"], "shape")
    total = g.op("Gather", [shape, g.const("axis", 1, np.int64)], "total64")
    total = g.op("Cast", [total], "total", to=onnx.TensorProto.INT32)
    head = g.const("head_w", g.matrix(width, vocabulary) * loud[:, None], dtype)
    if tied:
        table = g.op("Transpose", [head], "table", perm=[1, 0])
    else:
        table = g.const("table", g.matrix(vocabulary, width) * loud * 4, dtype)
    stream = g.op("Gather", [table, "input_ids"], "embed")
    x = g.op("SimplifiedLayerNormalization", [stream, gain("norm")], "norm", axis=-1, epsilon=1e-5)
    inputs = [
        value("input_ids", ["batch_size", "length"], onnx.TensorProto.INT64),
        value("attention_mask", ["batch_size", "total_length"], onnx.TensorProto.INT64),
    ]
    outputs = [value("logits", ["batch_size", "length", vocabulary], real)]
    for i in range(layers):
        past, present = ([f"{n}.{i}.key", f"{n}.{i}.value"] for n in ("past_key_values", "present"))
        inputs += [value(n, ["batch_size", 2, "past_length", head_size], real) for n in past]
        outputs += [value(n, ["batch_size", 2, "total_length", head_size], real) for n in present]
        if packed:
            qkv = [linear(x, f"qkv{i}", width, width + 4 * HEAD), "", ""]
        else:
            qkv = [linear(x, f"{n}{i}", width, width if n == "q" else 2 * HEAD) for n in "qkv"]
        operands = [*qkv, *past, last, total]
        heads = {"num_heads": width // HEAD, "kv_num_heads": 2}
        fused("GroupQueryAttention", operands, [f"mixed{i}", *present], **heads)
        x, stream = skip_norm(f"middle{i}", stream, linear(f"mixed{i}", f"out{i}", width, width))
        gate = g.op("Sigmoid", [linear(x, f"gate{i}", width, 2 * width)], f"opened{i}")
        x = g.op("Mul", [gate, linear(x, f"up{i}", width, 2 * width)], f"gated{i}")
        x = linear(x, f"down{i}", 2 * width, width)
        x, stream = skip_norm(f"end{i}", stream, x, i == layers - 1)
    g.op("MatMul", [x, head], "logits", name="head")
    return g.model(inputs, outputs, opset=22, ir_version=10)


def token_ids(count=8, length=32, seed=1):
    return np.random.default_rng(seed).integers(0, 1024, (count, length))


def logits_of(model, ids):
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for cache in model.graph.input[2:]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(cache.type.tensor_type.elem_type)
        feed[cache.name] = np.zeros((len(ids), 2, 0, HEAD), dtype)
    return run(model, feed)[0].astype(np.float32)


def divergence(model, quantized, ids):
    """The mean KL divergence of the next token."""
    want, got = (logits_of(each, ids).astype(np.float64) for each in (model, quantized))
    want, got = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (want, got))
    return float((np.exp(want) * (want - got)).sum(-1).mean())


def merged_decoder():
    """As optimum merges them: a branch for prompts, one for steps, and the weights outside."""
    g = GraphBuilder()
    table, inner = g.const("table", g.matrix(1024, 64) * 8), g.const("inner", g.matrix(64, 64))

    def branch(name, has_past):
        b = GraphBuilder()
        rows = b.op("Gather", [table, "input_ids"], f"{name}_rows")
        x = b.op("MatMul", [rows, inner], f"{name}_x")
        new = b.op("Unsqueeze", [x, "axis"], f"{name}_new")
        cache = b.op(
            "Concat", ["past_key_values.0.key"] * has_past + [new], f"{name}_cache", axis=2
        )
        head = b.op("Transpose", [table], f"{name}_head", perm=[1, 0])
        logits = b.op("MatMul", [b.op("Tanh", [x], f"{name}_tanh"), head], f"{name}_logits")
        return b.graph([], [value(logits, None), value(cache, None)])

    g.const("axis", [1], np.int64)
    branches = {"then_branch": branch("step", True), "else_branch": branch("prompt", False)}
    g.nodes.append(make_node("If", ["use_cache_branch"], ["logits", "present.0.key"], **branches))
    inputs = [
        value("input_ids", ["batch_size", "length"], onnx.TensorProto.INT64),
        value("past_key_values.0.key", ["batch_size", 1, "past_length", 64]),
        value("use_cache_branch", [1], onnx.TensorProto.BOOL),
    ]
    outputs = [
        value("logits", ["batch_size", "length", 1024]),
        value("present.0.key", ["batch_size", 1, "total_length", 64]),
    ]
    return g.model(inputs, outputs)
