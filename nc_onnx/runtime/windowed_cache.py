"""Have the cache of a sliding window grow from empty, as every other cache does.

onnxruntime-genai's builder gives such a layer a buffer of the window's size, which the operator
empties by itself. That takes neither an empty cache nor a padded batch, and with a window of 4,096
tokens each sample would carry hundreds of megabytes. A growing cache gives the same logits, since
`local_window_size` still hides the older tokens. Only our sessions are changed, and no saved model.
"""

from __future__ import annotations

import onnx

from nc_onnx.graph.skeleton import body_protos


def let_caches_grow(model: onnx.ModelProto) -> None:
    """Make each GroupQueryAttention node keep all tokens in its cache."""
    nodes = (node for body in body_protos(model) for node in body.node)
    for node in nodes:
        if node.op_type == "GroupQueryAttention":
            for attribute in node.attribute:
                if attribute.name == "sliding_window_cache":
                    attribute.i = 0
