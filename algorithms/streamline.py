"""Float rewrites that speed up integer kernels, and the operators between them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from nc_onnx import register_config
from nc_onnx.plugin import (
    Context,
    GraphEditor,
    LayerConfig,
    Stage,
    is_op,
    name_of,
    reads,
    register_stage,
)

from ._gelu import Gelu, exact_gelus, write_tanh_form
from ._widening import widen_depthwise


@register_config(algo_name="streamline", priority=15)
@dataclass(kw_only=True)
class StreamlineConfig(LayerConfig):
    """Float rewrites for speed on onnxruntime's CPU provider. Add it to a quantizing config."""

    model_level_fields: ClassVar[tuple[str, ...]] = (
        *LayerConfig.model_level_fields,
        "gelu",
        "masks",
        "channels",
    )

    #: Use GELU's tanh form, which is within 0.0005 of the exact one.
    gelu: bool = True
    #: Expand a padding mask once, in place of broadcasting it over the queries in every layer.
    masks: bool = True
    #: Add idle channels around depthwise Convs, up to a multiple of 16. It pays if they are static.
    channels: bool = False


@dataclass(frozen=True)
class _SharedMask:
    """Additions of one mask, which has a single row, to scores with equally many rows."""

    mask: ir.Value
    additions: list[ir.Node]


def _covered(context: Context, config: StreamlineConfig) -> set[str]:
    """A node that any config excludes must stay, or the exclusion would miss its replacement."""
    chosen = context.resolve(config).items()
    return {name for name, local in chosen if not isinstance(local, str)} - context.excluded()


def _gelus(model: ir.Model, covered: set[str]) -> list[Gelu]:
    # onnxruntime does not fuse a tanh form that writes a graph's output.
    inner = (gelu for gelu in exact_gelus(model) if not gelu.nodes[-1].outputs[0].is_graph_output())
    return [gelu for gelu in inner if covered.issuperset(map(name_of, gelu.nodes))]


def _row_count(value: ir.Value | None) -> int | str | None:
    if value is None or value.shape is None or len(value.shape) < 3:
        return None
    rows = value.shape[-2]
    return rows if isinstance(rows, int) else rows.value


def _shared_masks(model: ir.Model, covered: set[str]) -> list[_SharedMask]:
    found: dict[object, _SharedMask] = {}
    # Exports may give two inputs' different lengths one name, so the inputs must match too.
    behind: dict[ir.Value | None, frozenset[ir.Value]] = defaultdict(frozenset)
    behind.update((value, frozenset([value])) for value in model.graph.inputs)
    for node in model.graph:
        sources = frozenset[ir.Value]().union(*(behind[value] for value in reads(node)))
        behind.update(dict.fromkeys(node.outputs, sources))
        feeds_softmax = is_op(node, "Add") and any(is_op(n, "Softmax") for n in node.successors())
        if not feeds_softmax or node.name not in covered:
            continue
        for scores, mask in (node.inputs, node.inputs[::-1]):
            rows = _row_count(scores)
            is_computed = mask is not None and not mask.is_initializer()
            if mask is not None and is_computed and _row_count(mask) == 1 and rows not in (1, None):
                key = mask, rows, behind[scores] - behind[mask]
                found.setdefault(key, _SharedMask(mask, [])).additions.append(node)
    return [shared for shared in found.values() if len(shared.additions) > 1]


def _expand_once(editor: GraphEditor, shared: _SharedMask) -> None:
    first = shared.additions[0]
    mask = name_of(shared.mask)
    scores = next(value for value in first.inputs if value is not shared.mask)
    editor.beside(first)
    shape = editor.add("Shape", [name_of(scores)], f"{mask}_scores_shape")
    rows = editor.add("Gather", [shape, editor.constant("row_axis", [-2])], f"{mask}_rows")
    shape = editor.add("Concat", [rows, editor.constant("any_width", [1])], f"{mask}_shape", axis=0)
    expanded = editor.add("Expand", [mask, shape], f"{mask}_expanded")
    for node in shared.additions:
        editor.rewire(node, node.inputs.index(shared.mask), expanded)


def has_effect(context: Context, config: StreamlineConfig) -> bool:
    covered = _covered(context, config)
    return bool(_gelus(context.model, covered) or _shared_masks(context.model, covered))


@register_stage("streamline", Stage.REWRITE)
def streamline(context: Context, config: StreamlineConfig) -> None:
    editor = GraphEditor(context.model)
    covered = _covered(context, config)
    if config.gelu and (gelus := _gelus(context.model, covered)):
        for gelu in gelus:
            write_tanh_form(editor, gelu)
        context.calibrator.changed(f"tanh form of {[gelu.nodes[-1].name for gelu in gelus]}")
    for shared in _shared_masks(context.model, covered) if config.masks else ():
        _expand_once(editor, shared)
    editor.commit()
    editor.prune()
    if config.channels:
        widen_depthwise(context, covered)
