"""The values of the transformer inputs that follow from the token ids."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from nc_onnx.interface.signature import Input, InputRole, Signature, check_size
from nc_onnx.interface.tokens import PadToken
from nc_onnx.interface.wiring import DECODER_INPUT


def derive(
    spec: Input, given: Mapping[str, Any], signature: Signature, pad: PadToken | None = None
) -> np.ndarray | None:
    """Return the value of an input that a batch lacks, or None if it does not follow.

    Args:
        spec: The missing input.
        given: The batch's other inputs, by name.
        signature: The model's signature.
        pad: The token that the ids may be padded with. Without one, a mask is all ones.
    """
    sequence = _sequence_of(spec, given, signature)
    if sequence is None or spec.is_sequence:
        return None
    tokens = sequence.shape[:2]
    if spec.role is InputRole.CACHE:
        return _empty_cache(spec, batch=tokens[0] if len(tokens) > 1 else 1)
    rank = len(spec.shape or ())
    past = 0 if spec.describes_encoder else _past_length(given, signature)
    if past is None:
        return None
    if spec.role is InputRole.MASK:
        mask = np.ones((*tokens[:-1], past + tokens[-1]), np.int64)
        if pad is not None and sequence.dtype.kind in "iu" and sequence.shape == tokens:
            of_decoder = spec.name.startswith("decoder_") or DECODER_INPUT in signature.inputs
            mask[..., past:] = pad.real_tokens(sequence, of_decoder=of_decoder)
        return mask
    if spec.role is InputRole.TOKEN_TYPES:
        return np.zeros(tokens, np.int64)
    if spec.role is InputRole.POSITIONS:
        return _positions(spec, tokens, past, given, signature)
    if spec.role is InputRole.CACHE_SWITCH:
        return np.full((1,) * rank, past > 0)
    if spec.role is InputRole.LOGITS_KEPT and not rank:
        return np.zeros((), np.int64)
    return None


def _sequence_of(spec: Input, given: Mapping[str, Any], signature: Signature) -> np.ndarray | None:
    """Return the ids, embeddings or features that `spec` goes with."""
    if spec.name.startswith("encoder_"):
        names = ["encoder_input_ids", DECODER_INPUT]
    elif spec.name.startswith("decoder_"):
        names = ["decoder_input_ids", "decoder_inputs_embeds"]
    else:
        names = [signature.tokens.name] if signature.tokens else []
        names += ["inputs_embeds", "input_values"]
        lead = signature.lead
        if lead and len(signature.essential) == 1 and len(lead.shape or ()) >= 3:
            # Features may have time last, so only a shared axis says that the lengths agree.
            axis = (lead.shape or ())[1]
            shares_axis = axis != "" and (spec.shape or ())[1:] == (axis,)
            if spec.role is InputRole.CACHE or shares_axis:
                names.append(lead.name)
    arrays = (given.get(name) for name in names)
    return next((array for array in arrays if isinstance(array, np.ndarray) and array.ndim), None)


def _length_axis(cache: Input) -> int | None:
    """Return the axis along which a cache grows, which is its only free one besides the batch."""
    free = [axis for axis, size in enumerate(cache.shape or ()) if isinstance(size, str)]
    if _cache_batch_axis(cache) in free:
        free.remove(_cache_batch_axis(cache))
    return free[0] if len(free) == 1 else None


def _cache_batch_axis(cache: Input) -> int:
    # A cache of five axes stacks keys and values in front of the batch.
    is_stacked = len(cache.shape or ()) == 5 and cache.fixed(0) == 2
    return cache.batch_axis or int(is_stacked)


def _empty_cache(cache: Input, batch: int) -> np.ndarray | None:
    shape = list(cache.shape or ())
    batch_axis = _cache_batch_axis(cache)
    length_axis = _length_axis(cache)
    if re.search(r"\*| x ", str(shape[batch_axis])):
        return None  # The axis is batch times heads, and the model does not say how many heads.
    if isinstance(shape[batch_axis], str):
        shape[batch_axis] = batch
    if length_axis is not None:
        shape[length_axis] = 0
    elif not re.search("conv|recurrent|ssm", cache.name):
        return None  # Only a recurrent state is empty when it is full of zeros.
    sizes = [size for size in shape if isinstance(size, int)]
    check_size(cache.name, [max(size, 1) for size in sizes])
    return np.zeros(sizes, cache.dtype)


def _past_length(given: Mapping[str, Any], signature: Signature) -> int | None:
    """Return the number of tokens in the given cache, or None if its shape does not tell."""
    for name, value in given.items():
        cache = signature.inputs[name]
        if cache.role is InputRole.CACHE and not cache.describes_encoder and not cache.is_sequence:
            axis = _length_axis(cache)
            return None if axis is None else int(value.shape[axis])
    return 0


def _positions(
    spec: Input, tokens: tuple[int, ...], past: int, given: Mapping[str, Any], signature: Signature
) -> np.ndarray:
    length = tokens[-1]
    rank = len(spec.shape or tokens)
    positions = np.arange(past, past + length)
    if rank == 1:
        return positions
    for mask in signature.with_role(InputRole.MASK):
        is_own = mask.name in given and not mask.describes_encoder
        if is_own and np.shape(given[mask.name]) == (*tokens[:-1], past + length):
            # Padding takes up no positions.
            positions = np.maximum(np.cumsum(given[mask.name] > 0, -1) - 1, 0)[..., past:]
    # Multimodal rotary models take one copy of the positions for each spatial axis.
    copies = (spec.fixed(0) or 0,) if rank == 3 else ()
    if spec.fixed(len(copies)) == 1:
        return np.broadcast_to(np.atleast_2d(positions)[:1], (*copies, 1, length))
    return np.broadcast_to(positions, (*copies, *tokens))
