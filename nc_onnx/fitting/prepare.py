"""From the model as it was given to the float graph that algorithms work on."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from nc_onnx.config import BaseConfig, LayerConfig
from nc_onnx.fitting.refusals import check_integers, layout_notices
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.axes import with_axes
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.fused import split_fused_convs
from nc_onnx.graph.interface import use_channels_last, use_float32
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.narrowing import float32_nodes
from nc_onnx.graph.normalize import (
    FROM_FLOAT16,
    convert_opset,
    inline_functions,
    name_everything,
    normalize,
    store_trained_integers,
)
from nc_onnx.graph.regions import Regions
from nc_onnx.graph.sharing import share_constants
from nc_onnx.graph.traversal import nodes_of
from nc_onnx.ops.layers import Layer, find_layers
from nc_onnx.ops.loose import mark_loose_weights
from nc_onnx.ops.releases import lower_ir_version

_GELU_OPSET = 20


@dataclass
class Prepared:
    """`working` is a normalised copy of `reference`: `source` with the interface asked for."""

    source: ir.Model
    reference: ir.Model
    working: ir.Model
    #: The inputs that became NHWC.
    transposed: list[str]
    #: The run's configs, with what they exclude by place or size now excluded by name.
    configs: list[BaseConfig]
    notices: list[str]
    #: Operator types by node name, those that normalising folded away included.
    nodes: dict[str, str]
    #: Whether fake-quantized weights became integers, which is a result even if no layer is left.
    has_trained_integers: bool
    #: Of a model that is to stay float16, the nodes that it keeps in float32.
    float32_nodes: frozenset[str] | None


def prepare(
    source: ir.Model, configs: list[BaseConfig], settings: Settings, *, keep_source: bool
) -> Prepared:
    """Without `keep_source` nothing is copied, and the three models are one."""
    float32 = settings.float32
    nhwc = settings.channels_last
    source = with_axes(source, settings.axes)
    reference = copy_model(source) if keep_source and (float32 or nhwc) else source
    if float32:
        use_float32(reference)
    transposed = use_channels_last(reference) if nhwc else []

    working = copy_model(reference) if keep_source else reference
    # Before normalising, because a selector may name a node that is about to be folded away.
    outside = [_outside_regions(working, config) for config in configs]
    kept = None
    if settings.target.keeps_float16 and not float32:
        inline_functions(working)
        name_everything(working)
        kept = float32_nodes(working)
    if settings.target.min_runtime:
        lower_ir_version(working)
    nodes = normalize(working, fold_batch_norm=settings.fold_batch_norm)
    if "Gelu" in settings.target.integer_ops and nodes_of(working, "Erf"):
        convert_opset(working, _GELU_OPSET)
    split_fused_convs(GraphEditor(working))
    if settings.merge_duplicates:
        CommonSubexpressionEliminationPass()(working)
        name_everything(working)
    for graph in working.graphs() if float32 else ():
        for value in graph.initializers.values():
            value.meta.pop(FROM_FLOAT16, None)

    rewriter = Rewriter(working)
    rewriter.node_name.taken.update(nodes)
    trained = store_trained_integers(rewriter)
    named = {name for config in configs for name in getattr(config, "tensor_types", None) or ()}
    share_constants(rewriter, apart=named)
    mark_loose_weights(working)

    layers = find_layers(working)
    notices = check_integers(working, layers, trained) + layout_notices(working)
    narrowed = [
        _excluding(config, names | _too_small(layers, config))
        for config, names in zip(configs, outside, strict=True)
    ]
    return Prepared(
        source, reference, working, transposed, narrowed, notices, nodes, trained > 0, kept
    )


def _outside_regions(model: ir.Model, config: BaseConfig) -> set[str]:
    if not isinstance(config, LayerConfig) or not (
        config.input_nodes or config.output_nodes or config.subgraphs_to_exclude
    ):
        return set()
    inline_functions(model)
    name_everything(model)
    regions = Regions(model)
    names = regions.outside(config.input_nodes or (), config.output_nodes or ())
    for starts, ends in config.subgraphs_to_exclude or ():
        names |= regions.between(starts, ends)
    return names


def _too_small(layers: list[Layer], config: BaseConfig) -> set[str]:
    least = config.min_elements if isinstance(config, LayerConfig) else 0
    return {layer.name for layer in layers if layer.size < least}


def _excluding(config: BaseConfig, names: set[str]) -> BaseConfig:
    if not names or not isinstance(config, LayerConfig):
        return config
    excluded = list(dict.fromkeys([*(config.nodes_to_exclude or ()), *sorted(names)]))
    narrowed = config.replace(nodes_to_exclude=excluded)
    for selector, local in config.local_config.items():
        is_fallback = isinstance(local, str)
        narrowed.set_local(selector, local if is_fallback else local.replace(nodes_to_exclude=None))
    return narrowed
