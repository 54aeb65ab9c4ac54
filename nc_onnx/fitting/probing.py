"""Find the shapes of a graph's tensors by running it on two inputs of different sizes.

Shape inference stops at onnxruntime's own operators and at many computed Reshapes. Two runs show
which axes are constant, and which sizes go together.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import RandomData, Samples, load_samples
from nc_onnx.errors import DataError, ModelError
from nc_onnx.graph.pieces import constant_nodes
from nc_onnx.graph.values import array_of, constant_of, dims_of, is_op, name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.runtime.session import RuntimeOptions
from nc_onnx.runtime.shapes import ShapeSession

Feed = Mapping[str, Any]
#: The size of one axis in the first run and in the second.
Size = tuple[int, int]

_SEQUENCE_WRITERS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")
_ARITHMETIC = ("Sqrt", "Pow", "Div", "Reciprocal", "Cast", "Add", "Mul")


class Probe:
    """The shapes of the main graph's tensors in two runs, by name.

    The first run has one sample. The second has two, and another length along every other free
    axis, as far as the model allows. Inputs that declare a batch axis of their own get three.
    If the model does not run, no shape is known.

    Args:
        model: The model to run.
        samples: The first of them is resized. Without any, random values are drawn.
        options: The settings of the session.
    """

    def __init__(self, model: ir.Model, samples: Samples | None, options: RuntimeOptions) -> None:
        self._sizes: dict[str, tuple[Size, ...]] = {}
        self._numbers: dict[str, float] = {}
        with contextlib.suppress(DataError, ModelError):
            samples = samples or load_samples(RandomData(1), model, options=options)
            self._run(model, samples[0], options)

    def sizes(self, value: ir.Value | None) -> tuple[Size, ...] | None:
        """The sizes of each axis of `value`, or None if they are unknown."""
        if (tensor := constant_of(value)) is not None:
            return tuple((size, size) for size in dims_of(tensor))
        return self._sizes.get(name_of(value))

    def record(self, value: ir.Value, sizes: tuple[Size, ...] | None) -> None:
        """Note the `sizes` of a tensor that a rewrite made or changed. None makes them unknown."""
        if sizes is None:
            self._sizes.pop(name_of(value), None)
        else:
            self._sizes[name_of(value)] = sizes

    def number(self, value: ir.Value | None) -> float | None:
        """The single number that `value` holds in every run, such as one over a head's width."""
        array = array_of(value)
        if array is not None:
            return float(array.item()) if array.size == 1 else None
        return self._numbers.get(name_of(value))

    def _run(self, model: ir.Model, sample: Feed, options: RuntimeOptions) -> None:
        tensors = [value for node in model.graph for value in node.outputs if _is_tensor(value)]
        factors = _factors_from_shapes(model)
        session = ShapeSession(model, tensors, sample, options, factors)

        def run(feed: Feed) -> tuple[dict[str, tuple[int, ...]], list[Any]]:
            """The shapes by name, and the factors' values."""
            shapes, numbers = session.run(feed)
            given = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
            return given | shapes, numbers

        resizer = _Resizer(sample, Signature(model))
        first, first_numbers = run(resizer.feed((1, 1), _kept))
        second, second_numbers = first, first_numbers
        for batches, length in resizer.other_sizes():
            try:
                second, second_numbers = run(resizer.feed(batches, length))
            except ModelError:
                continue
            if resizer.has_two_batches and batches == (2, 2):
                # If one batch can be broadcast over the other, the two agree only by chance.
                with contextlib.suppress(ModelError):
                    third, _ = run(resizer.feed((2, 1), length))
                    second = {name: x for name, x in second.items() if x == third[name]}
            break
        self._sizes = {
            name: tuple(zip(first[name], shape, strict=True))
            for name, shape in second.items()
            if len(first[name]) == len(shape)
        }
        numbers = zip(factors, first_numbers, second_numbers, strict=True)
        self._numbers = {
            name: float(a.item()) for name, a, b in numbers if a.size == b.size == 1 and a == b
        }


def product(sizes: tuple[Size, ...]) -> Size:
    """The number of values along all of these axes, in each of the two runs."""
    return math.prod(size[0] for size in sizes), math.prod(size[1] for size in sizes)


def _is_tensor(value: ir.Value) -> bool:
    node = value.producer()
    if not value.name or node is None:
        return False
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    return not node.op_type.startswith(_SEQUENCE_WRITERS) and not is_op(node, "If", "Loop", "Scan")


def _factors_from_shapes(model: ir.Model) -> list[str]:
    """The square roots that are worked out from shapes, as an attention's scale may be."""
    fixed = constant_nodes(model.graph, "Shape")
    rooted: dict[ir.Node, None] = {}
    for node in model.graph:
        is_root = is_op(node, "Sqrt", "Pow") or any(n in rooted for n in node.predecessors())
        if is_root and node in fixed and is_op(node, *_ARITHMETIC):
            rooted[node] = None
    return [name_of(node.outputs[0]) for node in rooted]


def _kept(size: int) -> int:
    return size


def _halved(size: int) -> int:
    return -(-size // 2)


def _changed(size: int) -> int:
    """Another length. An axis that stayed at 1 would look like one that is broadcast."""
    return 3 if size == 1 else _halved(size)


class _Resizer:
    """Makes feeds of other sizes from the first row of a sample."""

    def __init__(self, sample: Feed, signature: Signature) -> None:
        self._sample = sample
        self._inputs = [
            spec
            for name, spec in signature.inputs.items()
            if isinstance(sample.get(name), np.ndarray) and sample[name].ndim
        ]
        lead = signature.lead
        # Some exporters name every axis anew, so a mask's own name for its batch says nothing.
        others = [
            spec
            for spec in self._inputs
            if spec.role is None and not spec.is_named_as_mask and lead and spec.name != lead.name
        ]
        others = [spec for spec in others if spec.fixed(spec.batch_axis) is None]
        names = {spec.batch_name for spec in others} - {"", lead.batch_name if lead else ""}
        #: The inputs whose batch need not be as large as the lead's.
        self._apart = {spec.name for spec in others if not spec.batch_name}
        self._apart |= {spec.name for spec in self._inputs if spec.batch_name in names}
        self.has_two_batches = bool(self._apart)

    def other_sizes(self) -> Iterator[tuple[tuple[int, int], Callable[[int], int]]]:
        """The arguments for `feed` that change its sizes, those that change most first."""
        batches = [(2, 3), (2, 2), (2, 1), (1, 1)]
        seen = {self._shapes((1, 1), _kept)}
        for choice in itertools.product(batches, (_changed, _halved, _kept)):
            if (shapes := self._shapes(*choice)) not in seen:
                seen.add(shapes)
                yield choice

    def feed(self, batches: tuple[int, int], length: Callable[[int], int]) -> Feed:
        """The sample in other sizes.

        Args:
            batches: How often the first row is repeated: in the lead input and those that go with
                it, and in the others.
            length: Gives each other free axis its size, from the one that it has.
        """
        feed = dict(self._sample)
        for spec, shape in zip(self._inputs, self._shapes(batches, length), strict=True):
            for axis in (axis for axis in range(len(shape)) if spec.fixed(axis) is None):
                places = [0] * shape[axis] if axis == spec.batch_axis else range(shape[axis])
                feed[spec.name] = feed[spec.name].take(places, axis, mode="wrap")
        return feed

    def _shapes(
        self, batches: tuple[int, int], length: Callable[[int], int]
    ) -> tuple[tuple[int, ...], ...]:
        shapes = []
        for spec in self._inputs:
            shape = list(self._sample[spec.name].shape)
            for axis, size in enumerate(shape):
                if size and spec.fixed(axis) is None:
                    is_batch = axis == spec.batch_axis
                    shape[axis] = batches[spec.name in self._apart] if is_batch else length(size)
            shapes.append(tuple(shape))
        return tuple(shapes)
