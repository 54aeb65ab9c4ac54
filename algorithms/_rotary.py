"""How far rotary position embedding can move a key's channels beyond what samples have shown.

It turns pairs of channels by an angle that grows with the position. The slowest pairs hardly turn
within a short sample, so a loud channel swings into its quiet partner only in a long context.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx.plugin import Array, array_of, layers_of

_SINES_OF_ATTENTION = 8
# By the domain of a RotaryEmbedding node.
_SINES_OF_EMBEDDING = {"": 2, "com.microsoft": 3}
# These treat every position alike, if all that they read is a key or a constant.
_IGNORE_POSITION = (
    *("Identity", "Cast", "Reshape", "Transpose", "Split", "Slice", "Add", "Mul"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"),
)


@dataclass(frozen=True)
class Rotation:
    """The way in which the channels of a head turn with the position. By default, none does."""

    #: For each pair, the largest sine of its angle at any position. The pairs lead the head.
    reach: tuple[float, ...] = ()
    #: Whether partners are neighbours. Otherwise they lie `len(reach)` channels apart.
    is_interleaved: bool = False
    #: Whether any channel may turn into any other, for all that the graph shows.
    is_unknown: bool = False

    def _partners(self, channels: int) -> tuple[Array, Array]:
        """Return each channel's partner and reach. One that does not turn is its own partner."""
        partners = np.arange(channels)
        reach = np.zeros(channels)
        pairs = np.arange(len(self.reach))
        first = 2 * pairs if self.is_interleaved else pairs
        second = first + 1 if self.is_interleaved else first + len(pairs)
        partners[first] = second
        partners[second] = first
        reach[first] = reach[second] = self.reach
        return partners, reach

    def extremes(self, cache: Array) -> Array:
        """Return each channel's peak and the longest vector of its pair, as [2, heads, channels].

        Args:
            cache: Keys or values, as [batch, heads, tokens, channels].
        """
        partners, _ = self._partners(cache.shape[-1])
        lengths = np.hypot(cache, cache[..., partners]) if self.reach else np.abs(cache)
        return np.stack([each.max((0, 2), initial=0) for each in (np.abs(cache), lengths)])

    def peaks(self, extremes: Array) -> Array:
        """Return each channel's peak at any position, from the maximum of some `extremes`."""
        peaks, lengths = extremes
        if self.is_unknown:
            return np.broadcast_to(peaks.max(1, keepdims=True), peaks.shape)
        partners, reach = self._partners(peaks.shape[-1])
        # A turn keeps a pair's length, and adds at most the sine's share of the partner.
        bound: Array = np.minimum(lengths, peaks + reach * peaks[:, partners])
        return bound


def rotation_of(attention: ir.Node) -> Rotation:
    """Return the rotation that the keys in a GroupQueryAttention node's cache have had."""
    if attention.attributes.get_int("do_rotary", 0):
        is_interleaved = attention.attributes.get_int("rotary_interleaved", 0)
        return _from_table(attention.inputs[_SINES_OF_ATTENTION], bool(is_interleaved))
    keys = attention.inputs[1] or attention.inputs[0]  # They may be packed with the queries.
    while keys is not None and (node := keys.producer()) is not None and not layers_of(node):
        if node.op_type == "RotaryEmbedding":
            sines = node.inputs[_SINES_OF_EMBEDDING[node.domain]]
            return _from_table(sines, bool(node.attributes.get_int("interleaved", 0)))
        operands = node.inputs if node.op_type in ("Add", "Mul") else node.inputs[:1]
        computed = [value for value in operands if array_of(value) is None]
        if node.op_type not in _IGNORE_POSITION or len(computed) != 1:
            return Rotation(is_unknown=True)
        keys = computed[0]
    return Rotation()


def _from_table(sines: ir.Value | None, is_interleaved: bool) -> Rotation:
    """Return the rotation that a table of [positions, pairs] describes, if it is a constant."""
    table = array_of(sines)
    if table is not None:
        reach = np.abs(table.reshape(-1, table.shape[-1])).max(0)
        return Rotation(tuple(reach.tolist()), is_interleaved)
    pairs = sines.shape[-1] if sines is not None and sines.shape else None
    if isinstance(pairs, int):
        return Rotation((1.0,) * pairs, is_interleaved)
    return Rotation(is_unknown=True)
