"""Completes a batch with the inputs that follow from its token ids, and says which they were."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nc_onnx.errors import DataError
from nc_onnx.interface.derived import derive
from nc_onnx.interface.signature import InputRole, Signature, shape_text
from nc_onnx.interface.tokens import PadToken

_DERIVED_AS = {
    InputRole.MASK: "all ones",
    InputRole.TOKEN_TYPES: "all zeros",
    InputRole.POSITIONS: "counting along the tokens",
    InputRole.CACHE: "an empty cache",
    InputRole.CACHE_SWITCH: "whether there is a cache",
    InputRole.LOGITS_KEPT: "0, which keeps all logits",
}


def complete(
    given: Mapping[str, Any], signature: Signature, pad: PadToken | None = None
) -> dict[str, Any]:
    """Return the full feed for a batch, in the order of the model's inputs.

    Args:
        given: The values that the batch has, by input name.
        signature: The model's signature.
        pad: The token that the ids may be padded with.
    """
    feed = dict(given)
    known = dict(given)
    missing = [s for s in signature.inputs.values() if s.name not in given and not s.is_optional]
    # Masks come first, because positions skip what they hide.
    for spec in sorted(missing, key=lambda spec: spec.role is not InputRole.MASK):
        value = derive(spec, known, signature, pad)
        if value is None or not spec.fits(value.shape):
            raise DataError(
                f"No value for input {spec}, and it does not follow from the others. The "
                f"model expects {signature}, but found {_describe(given)}."
            )
        feed[spec.name] = value.astype(spec.dtype)
        if spec.role is InputRole.MASK:
            known[spec.name] = value
    return {name: feed[name] for name in signature.inputs if name in feed}


def derivation_notices(
    given: Mapping[str, Any], signature: Signature, pad: PadToken | None
) -> list[str]:
    """Return a sentence for each kind of input that `complete` adds, given the same arguments."""
    derived_as = dict(_DERIVED_AS)
    if pad is not None:
        derived_as[InputRole.MASK] = f"ones, and zeros where the token {pad.id} pads a row"
    derived: dict[InputRole, list[str]] = {}
    for spec in signature.inputs.values():
        if spec.role is not None and spec.name not in given and not spec.is_optional:
            derived.setdefault(spec.role, []).append(spec.name)
    notices = []
    for role, names in derived.items():
        more = f" and {len(names) - 1} more like it" if len(names) > 1 else ""
        notices.append(f"The samples lack {names[0]!r}{more}; derived as {derived_as[role]}.")
    return notices


def _describe(given: Mapping[str, Any]) -> str:
    shapes = (f"{name!r} {shape_text(getattr(v, 'shape', None))}" for name, v in given.items())
    return ", ".join(shapes) or "nothing"
