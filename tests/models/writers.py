"""Decoders that write varied text, and a plain loop that decodes with them."""

import copy

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.helper import make_attribute, make_node

from tests.models.builder import run
from tests.models.shipped import HEAD, built_decoder


def rescaled(model, name, factor):
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), name))
    return model


def writer(dtype=np.float32, sharpness=0.4, **options):
    """A built decoder that is neither sure of its next token nor lost."""
    model = built_decoder(dtype, tied=False, **options)
    return rescaled(
        model, "head_w", np.where(np.arange(64) % 29 == 3, 1 / 12, 1)[:, None] * 6 * sharpness
    )


def empty_caches(model, rows):
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.input[2:]}
    return {
        name: np.zeros((rows, 2, 0, HEAD), onnx.helper.tensor_dtype_to_np_dtype(dtype))
        for name, dtype in types.items()
    }


def with_rotation(model, *, inside=True, interleaved=0, positions=512):
    """Give a writer's attention rotary positions, and its keys a loud channel that turns slowly."""
    angles = np.outer(np.arange(positions), 3.0 ** -np.arange(HEAD // 2))
    dtype = numpy_helper.to_array(model.graph.initializer[-1]).dtype
    bias = np.zeros(64 + 4 * HEAD)
    bias[64 + (10 if interleaved else 5) : 64 + 2 * HEAD : HEAD] = 8
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "qkv_bias": bias}
    constants = {name: array.astype(dtype) for name, array in constants.items()}
    if not inside:
        constants |= {"widths": np.array([64, 2 * HEAD, 2 * HEAD]), "start": np.array([0])}
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    nodes = []
    for node in map(copy.deepcopy, model.graph.node):
        if node.op_type == "GroupQueryAttention":
            biased = f"{node.name}_biased"
            nodes.append(make_node("Add", [node.input[0], "qkv_bias"], [biased]))
            node.input[0] = biased
            if inside:
                node.input.extend(["cos", "sin"])
                options = {"do_rotary": 1, "rotary_interleaved": interleaved}
                node.attribute.extend(make_attribute(*item) for item in options.items())
            else:  # It counts from 0 in every run, so it serves only for prompts.
                parts = [f"{biased}_{part}" for part in "qkv"]
                nodes.append(make_node("Split", [biased, "widths"], parts, axis=2))
                options = {"domain": "com.microsoft", "interleaved": interleaved}
                for part in parts[:2]:
                    operands = [part, "start", "cos", "sin"]
                    nodes.append(make_node("RotaryEmbedding", operands, [f"{part}_r"], **options))
                node.input[:3] = [f"{parts[0]}_r", f"{parts[1]}_r", parts[2]]
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def prompt_outputs(model, ids, mask=None):
    mask = np.ones_like(ids) if mask is None else mask
    return run(model, {"input_ids": ids, "attention_mask": mask, **empty_caches(model, len(ids))})


def stepped_logits(model, ids, start):
    """The logits from position `start` - 1 on: of one prompt, and then of one token at a time."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    caches = empty_caches(model, len(ids))
    found = []
    for end in range(start, ids.shape[1] + 1):
        feed = {"input_ids": ids[:, 0 if end == start else end - 1 : end], **caches}
        logits, *presents = session.run(
            None, {**feed, "attention_mask": np.ones_like(ids[:, :end])}
        )
        caches = dict(zip(caches, presents, strict=True))
        found.append(logits[:, -1])
    return np.stack(found, 1)


def mean_kl(want, got):
    want, got = (
        np.float64(x) - np.logaddexp.reduce(np.float64(x), -1, keepdims=True) for x in (want, got)
    )
    return float((np.exp(want) * (want - got)).sum(-1).mean())
