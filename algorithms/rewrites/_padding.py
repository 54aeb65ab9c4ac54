"""Follow a batch's padded positions through the graph, to see whether any output can show them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from nc_onnx.plugin import Probe, array_of, attribute, input_at, is_op, name_of, product, reads

from ._attention import VIEWS, Attention, Mask, mask_sizes
from ._rows import Rows, is_elementwise, is_product, picked_token, worked_axes


class Weighting(NamedTuple):
    """A tensor by which a pooling chooses tokens: it reads those for which some value is not 0."""

    tensor: ir.Value
    #: Its axis that is neither the batch nor the tokens.
    axis: int
    #: Whether it reads those for which some value is 0, as a Where's last operand does.
    is_inverted: bool = False


def inputs_behind(
    graph: ir.Graph, *, with_shapes: bool = False
) -> dict[ir.Value | None, frozenset[ir.Value]]:
    """For each tensor, the model's inputs on whose values it depends, or on whose shapes too."""
    behind = defaultdict[ir.Value | None, frozenset[ir.Value]](frozenset)
    behind.update((value, frozenset([value])) for value in graph.inputs)
    for node in graph:
        if with_shapes or not is_op(node, "Shape", "Size"):
            sources = frozenset[ir.Value]().union(*(behind[value] for value in reads(node)))
            behind.update(dict.fromkeys(node.outputs, sources))
    return behind


class PaddingFlow:
    """What it would take to leave the padding out, from the layers before an attention on.

    A tensor is "changed" if its padded positions would then hold other values. That does no harm
    as long as positions stay apart, until a mask hides them or a pooling leaves them out.

    Args:
        graph: The quantized graph.
        probe: It has the shapes.
        attentions: All attentions of the graph.
        first: The first of them whose mask comes from an input.

    Attributes:
        packed: The nodes that could run on the real tokens alone, in order.
        by_sequence: The attentions among them, which could run on one sequence at a time.
        masks: The masks that hide changed positions. Each key that one leaves visible is real.
            For each, whether the results of all its queries are read, and not only the real ones'.
        tokens: The positions that some node picks, which must not be left out either.
        weightings: The poolings' weights, of which the same holds.
        shape_readers: The Shape nodes of tensors that are not packed, with the tokens' axis.
        shown: The outputs whose padded positions would change.
        obstacle: Why the padding cannot be left out at all, or "" if it can.
    """

    def __init__(
        self, graph: ir.Graph, probe: Probe, attentions: list[Attention], first: Attention
    ) -> None:
        self._probe = probe
        self._behind = inputs_behind(graph)
        self._mask_inputs = frozenset[ir.Value]().union(
            *(self._behind[mask.tensor] for mask in first.masks)
        )
        sizes = mask_sizes(first.masks, probe) or ()
        self.rows = Rows(probe, sizes[::3])
        self.packed: list[ir.Node] = []
        self.by_sequence: list[Attention] = []
        self.masks: dict[tuple[Mask, ...], bool] = {}
        self.tokens: set[int] = set()
        self.weightings: dict[Weighting, None] = {}
        self.shape_readers: dict[ir.Node, int] = {}
        self.obstacle = ""
        #: For each changed tensor, the axis of its tokens. Its first axis has the batch, and
        #: perhaps several heads for each sample.
        self._changed: dict[ir.Value | None, int] = {}
        self._packed: set[ir.Value | None] = set()
        #: The packed tensors whose padding a pooling's weights have set to zero.
        self._zeroed: dict[ir.Value | None, Weighting] = {}
        #: The tensors that cannot be computed before the first packed one.
        self._later: set[ir.Value] = set()

        self._follow(graph, attentions, self._start(first))
        self.shown = [value for value in graph.outputs if self._read_outside(value)]
        needed = [mask.tensor for masks in self.masks for mask in masks]
        needed += [weighting.tensor for weighting in self.weightings]
        if self.rows.leading[1:] == ((1, 1),):
            self.obstacle = "a sequence has only one token"
        if not self.obstacle and not self.masks:
            self.obstacle = "the layers before the attention do not keep the tokens apart"
        if not self.obstacle and not self._later.isdisjoint(needed):
            self.obstacle = "a mask is computed from the tokens' own vectors"

    def _start(self, first: Attention) -> set[ir.Node]:
        """The products that read what gives the first keys, and the row-wise nodes before them."""
        node = first.key.producer()
        while node is not None and not is_product(node):
            source = max(node.inputs, key=lambda value: len(self._behind[value]), default=None)
            node = None if source is None else source.producer()
        found: set[ir.Node] = set()
        source = input_at(node, 0) if node is not None else None
        readers = source.uses() if source is not None else ()
        waiting = [node, *(each for each, index in readers if is_product(each) and not index)]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in found and (indices := self.rows.inputs_of(node)):
                found.add(node)
                values = (node.inputs[index] for index in indices)
                waiting += [value.producer() for value in values if value is not None]
        return found

    def _follow(self, graph: ir.Graph, attentions: list[Attention], start: set[ir.Node]) -> None:
        within = {node: attention for attention in attentions for node in attention.nodes}
        for node in graph:
            values = reads(node)
            if is_op(node, "Shape") and (values[0] in self._packed or self._is_answered(node)):
                continue  # Its answer will come from the sizes of the batch.
            if node in start or not self._later.isdisjoint(values):
                self._later.update(node.outputs)
            if node in within:
                if node is within[node].nodes[-1]:
                    self._attend(within[node])
            elif node in start or any(value in self._changed for value in values):
                self._pass_through(node, node in start)
            if self.obstacle:
                return

    def _is_answered(self, reader: ir.Node) -> bool:
        """Note a Shape of a changed tensor, if only the batch and the tokens vary in that."""
        axis = self._changed.get(reader.inputs[0])
        sizes = self._probe.sizes(reader.inputs[0]) or ()
        if axis is None or sizes[:1] != self.rows.leading[:1]:
            return False
        if any(one != other for one, other in sizes[1:axis] + sizes[axis + 1 :]):
            return False
        self.shape_readers[reader] = axis
        return True

    def _pass_through(self, node: ir.Node, is_start: bool) -> None:
        if is_op(node, "Shape", "Size") or (not is_start and self._pools(node)):
            return
        with_rows = [node.inputs[index] for index in self.rows.inputs_of(node)]
        changed = [value for value in reads(node) if value in self._changed]
        if with_rows and all(value in with_rows and self._changed[value] == 1 for value in changed):
            self._pack(node)
            others = [value for value in with_rows if value and self._is_from_mask(value)]
            if is_op(node, "Mul") and others and not self.rows.is_flat(others[0]):
                self._zeroed[node.outputs[0]] = Weighting(others[0], 2)
            return
        if not (changed := [value for value in changed if self._read_outside(value)]):
            return
        token = picked_token(node, self._probe)
        if token is not None and changed == [node.inputs[0]] and self._changed[changed[0]] == 1:
            self.tokens.add(token)
            return
        for result in (value for value in node.outputs if value.name):
            axes = {self._token_axis(node, value, result) for value in changed}
            axis = axes.pop()
            if axis is None or axes:
                self.obstacle = (
                    f"the {node.op_type} node {name_of(node)!r} may carry the padding's values "
                    "into other positions"
                )
                return
            self._changed[result] = axis

    def _pack(self, node: ir.Node) -> None:
        self.packed.append(node)
        self._packed.update(node.outputs)
        self._changed.update(dict.fromkeys(node.outputs, 1))

    def _read_outside(self, value: ir.Value) -> bool:
        """Note that the tensor is needed with its padding. Returns whether that would differ."""
        if value in self._zeroed:
            # Unpacking fills the padding with zeros, which is what it held.
            self.weightings[self._zeroed[value]] = None
            return False
        return value in self._changed

    def _is_from_mask(self, value: ir.Value | None) -> bool:
        behind = self._behind[value]
        return bool(behind) and behind <= self._mask_inputs and value not in self._later

    def _pools(self, node: ir.Node) -> bool:
        """Note the weights of a Where or MatMul that reads only the tokens that a mask chooses."""
        if not is_op(node, "Where", "MatMul") or not self._is_from_mask(node.inputs[0]):
            return False
        weights = node.inputs[0]
        changed = [value for value in node.inputs[1:] if value in self._changed]
        sizes = self._probe.sizes(weights) or ()
        if weights is None or len(changed) != 1 or len(sizes) != 3 or self.rows.is_flat(changed[0]):
            return False
        axis = 1 if is_op(node, "MatMul") else 2
        has_rows = self._changed[changed[0]] == 1 and self.rows.width(changed[0])
        if not has_rows or sizes[:axis] + sizes[axis + 1 :] != self.rows.leading:
            return False
        is_inverted = is_op(node, "Where") and changed[0] is node.inputs[2]
        self.weightings[Weighting(weights, axis, is_inverted)] = None
        return True

    def _attend(self, attention: Attention) -> None:
        operands = attention.query, attention.key, attention.value
        rank = len(self._probe.sizes(attention.query) or ())
        tokens = rank - 2
        wanted = tokens, tokens if attention.is_operator else 3, tokens
        axes = [self._changed.get(value) for value in operands]
        if axes == [None] * 3:
            return
        sizes = mask_sizes(attention.masks, self._probe) or ()
        is_masked = sizes[::3] == self.rows.leading
        are_apart = all(axis in (None, own) for axis, own in zip(axes, wanted, strict=True))
        if not are_apart or not (is_masked or axes[1:] == [None, None]):
            name = name_of(attention.nodes[-1])
            self.obstacle = f"no mask hides the padding from the attention at {name!r}"
            return
        if any(axes[1:]):
            self.masks[attention.masks] = self.masks.get(attention.masks) or not axes[0]
        # A bias for each head, such as T5's, is more than a mask.
        if attention.is_operator and self._packed.issuperset(operands) and sizes[1] == (1, 1):
            self.by_sequence.append(attention)
            self._pack(attention.nodes[0])
        elif axes[0]:
            self._changed[attention.result] = tokens

    def _token_axis(self, node: ir.Node, value: ir.Value, result: ir.Value) -> int | None:
        """The axis of `result` that has the tokens of `value`, if the node keeps them apart."""
        axis = self._changed[value]
        before = self._probe.sizes(value)
        after = self._probe.sizes(result)
        if not before or not after:
            return None
        is_first = value is node.inputs[0] and value not in node.inputs[1:]
        if value in self._packed and self.rows.is_flat(value):
            if not is_op(node, *VIEWS):
                return None
            before = (*self.rows.leading, before[-1])
        found = None
        keeps_places = is_first and node.op_type in ("RotaryEmbedding", "Expand")
        if is_elementwise(node, self._probe) or keeps_places:
            found = axis if len(after) == len(before) and after[0] == before[0] else None
        elif is_first and is_op(node, "Transpose"):
            order = list(attribute(node, "perm", range(len(before))[::-1]))
            found = order.index(axis) if order[0] == 0 else None
        elif is_first and is_op(node, *VIEWS):
            places = range(1, len(after))
            alike = (n for n in places if product(after[:n]) == product(before[:axis]))
            found = next((n for n in alike if after[n] == before[axis]), None)
        elif is_first or is_op(node, "Concat"):
            found = self._past_other_axes(node, axis, len(after) - len(before))
        batch, tokens = self.rows.leading
        is_batch_first = not any(size % each for size, each in zip(after[0], batch, strict=True))
        return found if found is not None and after[found] == tokens and is_batch_first else None

    def _past_other_axes(self, node: ir.Node, axis: int, added_axes: int) -> int | None:
        """Where `axis` ends up, if the node works along other axes than it and the batch."""
        worked = worked_axes(node, self._probe)
        if not worked or not worked.isdisjoint((0, axis)):
            return None
        if is_op(node, "Gather") and array_of(node.inputs[1]) is None:
            return None
        if not added_axes or min(worked) > axis:
            return axis
        return axis + added_axes if max(worked) < axis else None
