"""The output in which a decoder scores the next token, and the mask of its own tokens."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.interface.caches import is_cache
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.interface.vocabulary import vocabulary_size
from nc_onnx.interface.wiring import DECODER_INPUT, logits_name


@dataclass(frozen=True)
class NextToken:
    """The names of the tensors by which a program finds a decoder's next token."""

    #: The output of [batch, tokens, vocabulary].
    logits: str
    #: The input of [batch, tokens so far] that tells tokens from padding, if there is one.
    mask: str | None


def next_token_of(model: ir.Model) -> NextToken | None:
    """Return where a float `model` scores a token at each position, or None if it does not."""
    if not model.graph.outputs:
        return None
    name = logits_name(model)
    logits = next(value for value in model.graph.outputs if name_of(value) == name)
    if logits.shape is not None and len(logits.shape) != 3:
        return None
    # A decoder that is given embeddings has no table to show its vocabulary.
    is_named_so = name == "logits" and any(map(is_cache, model.graph.inputs))
    if not is_named_so and vocabulary_size(logits) is None:
        return None
    signature = Signature(model)
    # Beside an encoder, a mask may be the encoder's. A decoder's prompt is not padded there.
    if any(each == DECODER_INPUT or each.startswith("decoder_") for each in signature.inputs):
        return NextToken(name, None)
    masks = signature.with_role(InputRole.MASK)
    is_plain = len(masks) == 1 and len(masks[0].shape or ()) == 2 and not masks[0].is_optional
    return NextToken(name, masks[0].name if is_plain else None)
