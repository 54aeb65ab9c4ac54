"""Fills in the transformer inputs that follow from the token ids."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from nc_onnx.data._items import Context
from nc_onnx.errors import DataError
from nc_onnx.interface.signature import Input, Role, Signature, check_size, shape_text

_DERIVED_AS = {
    Role.MASK: "all ones, so padding counts as content",
    Role.TOKEN_TYPES: "all zeros",
    Role.POSITIONS: "counting along the tokens",
    Role.CACHE: "an empty cache",
    Role.CACHE_SWITCH: "whether there is a cache",
    Role.LOGITS_KEPT: "0, which keeps all logits",
}


def complete(given: dict[str, Any], context: Context) -> dict[str, Any]:
    """The full feed, in the model's input order."""
    signature = context.signature
    feed = {}
    derived: dict[Role, list[str]] = {}
    for name, spec in signature.inputs.items():
        if name in given:
            feed[name] = given[name]
        elif not spec.is_optional:
            value = _derive(spec, given, signature)
            if spec.role is None or value is None or not spec.fits(value.shape):
                raise DataError(
                    f"No value for input {spec}, and it does not follow from the others. The "
                    f"model expects {signature}, but found {_describe(given)}."
                )
            feed[name] = value.astype(spec.dtype)
            derived.setdefault(spec.role, []).append(name)
    for role, names in derived.items():
        more = f" and {len(names) - 1} more like it" if len(names) > 1 else ""
        context.notice(f"The samples lack {names[0]!r}{more}; derived as {_DERIVED_AS[role]}.")
    return feed


def _describe(given: dict[str, Any]) -> str:
    shapes = (f"{name!r} {shape_text(getattr(v, 'shape', None))}" for name, v in given.items())
    return ", ".join(shapes) or "nothing"


def _derive(spec: Input, given: dict[str, Any], signature: Signature) -> np.ndarray | None:
    tokens = _token_shape(spec, given, signature)
    if tokens is None or spec.is_sequence:
        return None
    if spec.role is Role.CACHE:
        return _empty_cache(spec, batch=tokens[0] if len(tokens) > 1 else 1)
    rank = len(spec.shape or ())
    past = 0 if spec.name.startswith("encoder_") else _past_length(given, signature)
    if past is None:
        return None
    if spec.role is Role.MASK:
        return np.ones((*tokens[:-1], past + tokens[-1]), np.int64)
    if spec.role is Role.TOKEN_TYPES:
        return np.zeros(tokens, np.int64)
    if spec.role is Role.POSITIONS:
        return _positions(spec, tokens, past, given, signature)
    if spec.role is Role.CACHE_SWITCH:
        return np.full((1,) * rank, past > 0)
    if spec.role is Role.LOGITS_KEPT and not rank:
        return np.zeros((), np.int64)
    return None


def _token_shape(
    spec: Input, given: dict[str, Any], signature: Signature
) -> tuple[int, ...] | None:
    """The batch size and length of the sequence that `spec` goes with."""
    if spec.name.startswith("encoder_"):
        names = ["encoder_input_ids", "encoder_hidden_states"]
    elif spec.name.startswith("decoder_"):
        names = ["decoder_input_ids", "decoder_inputs_embeds"]
    else:
        names = [signature.tokens.name] if signature.tokens else []
        names += ["inputs_embeds", "input_values"]
        lead = signature.lead
        if lead and len(signature.essential) == 1 and len(lead.shape or ()) >= 3:
            # Features may have time last, so only a shared axis says that the lengths agree.
            axis = (lead.shape or ())[1]
            if spec.role is Role.CACHE or (axis != "" and (spec.shape or ())[1:] == (axis,)):
                names.append(lead.name)
    arrays = (given.get(name) for name in names)
    return next((a.shape[:2] for a in arrays if isinstance(a, np.ndarray) and a.ndim), None)


def _length_axis(cache: Input) -> int | None:
    """The axis along which a cache grows: its only free one besides the batch."""
    free = [axis for axis, size in enumerate(cache.shape or ()) if isinstance(size, str)]
    if _cache_batch_axis(cache) in free:
        free.remove(_cache_batch_axis(cache))
    return free[0] if len(free) == 1 else None


def _cache_batch_axis(cache: Input) -> int:
    # Five axes stack keys and values in front of the batch.
    return cache.batch_axis or int(len(cache.shape or ()) == 5 and cache.fixed(0) == 2)


def _empty_cache(cache: Input, batch: int) -> np.ndarray | None:
    shape = list(cache.shape or ())
    batch_axis = _cache_batch_axis(cache)
    length_axis = _length_axis(cache)
    if re.search(r"\*| x ", str(shape[batch_axis])):
        return None  # Batch times heads, and the model does not say how many heads.
    if isinstance(shape[batch_axis], str):
        shape[batch_axis] = batch
    if length_axis is not None:
        shape[length_axis] = 0
    elif not re.search("conv|recurrent|ssm", cache.name):
        return None  # Only a recurrent state is empty when it is full of zeros.
    sizes = [size for size in shape if isinstance(size, int)]
    check_size(cache.name, [max(size, 1) for size in sizes])
    return np.zeros(sizes, cache.dtype)


def _past_length(given: dict[str, Any], signature: Signature) -> int | None:
    for name, value in given.items():
        cache = signature.inputs[name]
        if cache.role is Role.CACHE and "encoder" not in name and not cache.is_sequence:
            axis = _length_axis(cache)
            return None if axis is None else int(value.shape[axis])
    return 0


def _positions(
    spec: Input, tokens: tuple[int, ...], past: int, given: dict[str, Any], signature: Signature
) -> np.ndarray:
    length = tokens[-1]
    rank = len(spec.shape or tokens)
    positions = np.arange(past, past + length)
    if rank == 1:
        return positions
    for mask in signature.with_role(Role.MASK):
        is_own = mask.name in given and not mask.name.startswith("encoder_")
        if is_own and np.shape(given[mask.name]) == (*tokens[:-1], past + length):
            # Padding takes up no positions.
            positions = np.maximum(np.cumsum(given[mask.name] > 0, -1) - 1, 0)[..., past:]
    # Multimodal rotary models take one copy of the positions per spatial axis.
    copies = (spec.fixed(0) or 0,) if rank == 3 else ()
    if spec.fixed(len(copies)) == 1:
        return np.broadcast_to(np.atleast_2d(positions)[:1], (*copies, 1, length))
    return np.broadcast_to(positions, (*copies, *tokens))
