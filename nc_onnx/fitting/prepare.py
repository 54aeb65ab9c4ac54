"""Turn the user's model into the normalised float graph that algorithms work on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass

from nc_onnx.config import BaseConfig, LayerConfig
from nc_onnx.data import Samples
from nc_onnx.fitting.refusals import check_integers, layout_notices
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.axes import fix_axes, free_axes, sizes_in
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.fused import split_fused_convs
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
from nc_onnx.ops.conformance import check_source
from nc_onnx.ops.layers import Layer, find_layers
from nc_onnx.ops.loose import mark_loose_weights
from nc_onnx.ops.releases import lower_ir_version
from nc_onnx.ops.targets import Target
from nc_onnx.precision.constants import GELU_OPSET


@dataclass
class Prepared:
    """What `prepare` found out about a model."""

    #: The run's configs. What they exclude by place or size is now excluded by name.
    configs: list[BaseConfig]
    #: Warnings for the report.
    notices: list[str]
    #: Operator types by node name, including the nodes that normalising folded away.
    nodes: dict[str, str]
    #: Whether fake-quantized weights became integers, which is a result even if no layer is left.
    has_trained_integers: bool
    #: For a model that is to stay float16, the nodes that it keeps in float32.
    float32_nodes: frozenset[str] | None


def prepare(
    working: ir.Model, configs: list[BaseConfig], settings: Settings, samples: Samples | None
) -> Prepared:
    """Normalise a float model in place, and refuse it if it is quantized already.

    Args:
        working: A private copy of the float model.
        configs: The parts of the run's config.
        settings: The run's settings.
        samples: Their shapes fix the free axes, if the target needs that.
    """
    float32 = settings.float32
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
        convert_opset(working, GELU_OPSET)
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
    notices = check_integers(working, layers, trained, configs) + layout_notices(working)
    notices += check_source(working, settings.target)
    notices += _settle_axes(working, samples, settings.target)
    narrowed = [
        _excluding(config, names | _too_small(layers, config))
        for config, names in zip(configs, outside, strict=True)
    ]
    return Prepared(narrowed, notices, nodes, trained > 0, kept)


def _settle_axes(model: ir.Model, samples: Samples | None, target: Target) -> list[str]:
    """If the target needs fixed shapes, take those of all the samples, or return a warning."""
    if not target.fixed_shapes or not (free := free_axes(model)):
        return []
    shapes = ({name: np.shape(value) for name, value in feed.items()} for feed in samples or ())
    seen = {tuple(sizes_in(model, each).items()) for each in shapes}
    if len(seen) == 1:
        fix_axes(model, dict(seen.pop()))
        return []
    example = ", ".join(f"{name!r}: ..." for name in free)
    return [
        f"The target {target.name!r} runs fixed shapes only, and the samples do not settle them. "
        f"Pass axes={{{example}}} (--axis), or override the free dimensions when loading the model."
    ]


def _outside_regions(model: ir.Model, config: BaseConfig) -> set[str]:
    """The nodes that the config excludes by their place in the graph."""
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
    """A copy of the config that also excludes these nodes, whatever its overrides say."""
    if not names or not isinstance(config, LayerConfig):
        return config
    excluded = list(dict.fromkeys([*(config.nodes_to_exclude or ()), *sorted(names)]))
    narrowed = config.replace(nodes_to_exclude=excluded)
    for selector, local in config.local_config.items():
        is_fallback = isinstance(local, str)
        narrowed.set_local(selector, local if is_fallback else local.replace(nodes_to_exclude=None))
    return narrowed
