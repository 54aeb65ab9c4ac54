"""Find the kernel that onnxruntime runs for each weighted layer, after its graph fusions."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx_ir as ir

from nc_onnx.errors import ModelError
from nc_onnx.graph.skeleton import without_maps
from nc_onnx.ops.integer_ops import DECODING, INTEGER_OPS, integer_op
from nc_onnx.runtime.session import RuntimeOptions, open_session, private_folder, session_settings

# The inputs at which each operator may have its weight.
_FLOAT_OPS = {
    **dict.fromkeys(("Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "Attention"), (1,)),
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm"), (1, 0)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "DeformConv": (1,),
    "MoE": (2, 4),
}
_WEIGHT_INPUTS = _FLOAT_OPS | {
    name: row.weights for name, row in INTEGER_OPS.items() if row.family in _FLOAT_OPS
}
_INTEGER_ACCURACY_LEVEL = 4
# With other blocks, 2-bit MatMulNBits computes in float at every accuracy level.
_TWO_BIT_BLOCKS = (32, 64, 128)
# A fusion is assumed to absorb at most this many nodes around a layer. The bound keeps the search
# linear.
_SEARCH_NODES = 32


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The kernel that runs a layer.

    Attributes:
        op_type: The operator's type after the runtime's fusions, such as "QLinearConv".
        integer: Whether it multiplies integers.
    """

    op_type: str
    integer: bool


def layer_kernels(model: ir.Model, options: RuntimeOptions | None = None) -> dict[str, Kernel]:
    """Find the kernel of each named node that multiplies by a constant weight.

    Args:
        model: The model.
        options: The settings of onnxruntime's session.

    Returns:
        The kernels by node name. A node that never runs, because it is unused or constant, is left
        out. The result is empty if `optimized_graph` gives no graph.
    """
    optimized = optimized_graph(model, options)
    if optimized is None:
        return {}
    index = _KernelIndex(optimized)
    constants = _constant_values(model.graph)
    kernels = {}
    for node in model.graph.all_nodes():
        lineage = _weight_lineage(node, constants)
        if node.name and lineage and (match := index.find(node, lineage)) is not None:
            kernels[node.name] = Kernel(match.op_type, _multiplies_integers(match))
    return kernels


def _multiplies_integers(node: ir.Node) -> bool:
    bits = node.attributes.get_int("bits")
    block = node.attributes.get_int("block_size")
    level = node.attributes.get_int("accuracy_level")
    has_kernel = bits != 2 or block in _TWO_BIT_BLOCKS
    return integer_op(node).computes or (level == _INTEGER_ACCURACY_LEVEL and has_kernel)


def optimized_graph(model: ir.Model, options: RuntimeOptions | None = None) -> ir.Graph | None:
    """Return the graph as onnxruntime runs it, after its fusions and without its large weights.

    The result is None if that graph cannot be read: in memory-only mode, or when a provider
    compiles it.
    """
    options = options or RuntimeOptions()
    if options.in_memory:
        return None
    # The last level only changes memory layouts, and renames nodes as it does.
    settings = session_settings(options, "extended")
    settings.add_session_config_entry("session.disable_prepacking", "1")
    settings.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "optimized.data"
    )
    with private_folder() as folder:
        settings.optimized_model_filepath = str(folder / "optimized.onnx")
        try:
            open_session(model, options, settings)
        except ModelError as error:
            if "compiled nodes" in str(error):
                return None
            raise
        proto = onnx.load(settings.optimized_model_filepath, load_external_data=False)
    return ir.serde.deserialize_graph(without_maps(proto).graph)


class _KernelIndex:
    """The weighted nodes of an optimised graph, by the names that may survive a fusion."""

    def __init__(self, graph: ir.Graph) -> None:
        self._by_name: dict[str | None, list[ir.Node]] = defaultdict(list)
        self._by_weight: dict[str | None, list[ir.Node]] = defaultdict(list)
        self._producers: dict[str | None, list[ir.Node]] = defaultdict(list)
        constants = _constant_values(graph)
        self._weighted = set()
        for node in graph.all_nodes():
            for value in node.outputs:
                if value.name:
                    self._producers[value.name].append(node)
            if lineage := _weight_lineage(node, constants):
                self._weighted.add(node)
                self._by_name[node.name].append(node)
                for name in lineage:
                    self._by_weight[name].append(node)

    def find(self, node: ir.Node, lineage: list[str | None]) -> ir.Node | None:
        """Return the optimised node that does the work of `node`, whose weight has `lineage`."""
        ambiguous = None
        for candidates in self._candidates(node, lineage):
            if len(candidates) == 1:
                return candidates[0]
            if candidates and ambiguous is None:
                ambiguous = candidates[0]
        return ambiguous

    def _candidates(self, node: ir.Node, lineage: list[str | None]) -> Iterator[list[ir.Node]]:
        yield self._by_name.get(node.name, [])
        for value in node.outputs:
            yield [n for n in self._producers.get(value.name, []) if n in self._weighted]
        for name in lineage:
            yield self._by_weight.get(name, [])
        # A fused node takes the output name of the last node that it absorbs.
        for follower in _nearby([node], ir.Node.successors):
            survivors = [n for v in follower.outputs for n in self._producers.get(v.name, [])]
            if survivors:
                upstream = _nearby(survivors, ir.Node.predecessors)
                yield [n for n in upstream if n in self._weighted][:1]
                return


def _nearby(start: list[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
    """The nodes closest to `start`, nearest first."""
    found = list(start)
    for node in found:
        for neighbour in step(node):
            if len(found) >= _SEARCH_NODES:
                return found
            if neighbour not in found:
                found.append(neighbour)
    return found


def _constant_values(graph: ir.Graph) -> set[ir.Value]:
    constants = {v for body in (graph, *graph.subgraphs()) for v in body.initializers.values()}
    for node in graph.all_nodes():
        if node.op_type == "Constant" or (
            node.op_type in DECODING and all(v is None or v in constants for v in node.inputs)
        ):
            constants.update(node.outputs)
    return constants


def _weight_lineage(node: ir.Node, constants: set[ir.Value]) -> list[str | None]:
    """The names of a node's weight, from its input back to storage. Empty if it has no weight."""
    slots = [node.inputs[i] for i in _WEIGHT_INPUTS.get(node.op_type, ()) if i < len(node.inputs)]
    value = next((value for value in slots if value in constants), None)
    names: list[str | None] = []
    while value is not None and len(names) < _SEARCH_NODES:
        names.append(value.name)
        producer = value.producer()
        value = producer.inputs[0] if producer is not None and producer.inputs else None
    return names
