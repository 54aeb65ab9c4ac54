"""Decoders that write varied text, and a plain loop that decodes with them."""

import numpy as np
import onnx
from onnx import numpy_helper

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
