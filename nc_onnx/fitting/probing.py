"""Find the shapes of a graph's tensors by running it on two inputs of different sizes.

Shape inference stops at onnxruntime's own operators and at many computed Reshapes. Two runs show
which axes are constant, and which sizes go together.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data import RandomData, Samples, load_samples
from nc_onnx.errors import DataError, ModelError
from nc_onnx.graph.pieces import constant_nodes, extract
from nc_onnx.graph.values import array_of, constant_of, dims_of, is_op, name_of
from nc_onnx.interface.signature import Signature
from nc_onnx.runtime.session import RuntimeOptions, Session

Feed = Mapping[str, Any]
#: The size of one axis in the first run and in the second.
Size = tuple[int, int]

_SEQUENCE_WRITERS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")


class Probe:
    """The shapes of the main graph's tensors in two runs, by name.

    The first run has one sample. The second has two, and every other free axis is halved, as far
    as the model allows. If the model does not run, no shape is known.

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
        piece = extract(model, tensors, sample)
        by_name = {name_of(value): value for value in piece.graph.outputs}
        # With only shapes as outputs, no activation outlives its readers.
        for index, value in enumerate(by_name.values()):
            shape = ir.val(f"{value.name}/nc_onnx/shape", ir.DataType.INT64)
            piece.graph.append(ir.node("Shape", [value], outputs=[shape], name=shape.name))
            piece.graph.outputs[index] = shape
        piece.graph.outputs.extend(by_name[name] for name in factors)
        session = Session(piece, options, optimization="none")

        signature = Signature(model)
        one_sample = _resized(sample, signature, batch=1, divisor=1)
        runs = [(one_sample, session.run(one_sample))]
        for feed in _other_sizes(sample, signature):
            with contextlib.suppress(ModelError):
                runs.append((feed, session.run(feed)))
                break
        (first_feed, first), (second_feed, second) = runs[0], runs[-1]
        shapes = [
            (name, np.shape(first_feed[name]), np.shape(second_feed[name])) for name in sample
        ]
        shapes += [(name, a.tolist(), b.tolist()) for name, a, b in zip(by_name, first, second)]  # noqa: B905
        self._sizes = {
            name: tuple(zip(a, b, strict=True)) for name, a, b in shapes if len(a) == len(b)
        }
        numbers = zip(factors, first[len(by_name) :], second[len(by_name) :], strict=True)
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
        if is_root and node in fixed and is_op(node, "Sqrt", "Pow", "Div", "Reciprocal", "Cast"):
            rooted[node] = None
    return [name_of(node.outputs[0]) for node in rooted]


def _other_sizes(sample: Feed, signature: Signature) -> Iterator[Feed]:
    """Feeds that differ from one sample in their sizes, the one that differs most first."""
    for batch, divisor in ((2, 2), (2, 1), (1, 2)):
        yield _resized(sample, signature, batch, divisor)


def _resized(sample: Feed, signature: Signature, batch: int, divisor: int) -> Feed:
    """The sample with its first row `batch` times, and its other free axes cut by `divisor`."""
    feed = dict(sample)
    for name, spec in signature.inputs.items():
        array = feed.get(name)
        if not isinstance(array, np.ndarray):
            continue
        for axis in (axis for axis in range(array.ndim) if spec.fixed(axis) is None):
            size = array.shape[axis]
            is_batch = axis == spec.batch_axis and size
            array = array.take([0] * batch if is_batch else range(-(-size // divisor)), axis)
        feed[name] = array
    return feed
