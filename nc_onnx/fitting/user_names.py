"""Keep selectors and reports in the user's names, after rewrites have replaced their nodes.

Plans, rankings and layer errors all go by a layer's node name. So a new layer takes the name of
the first of the user's layers that it stands for, and only selectors and lists of layers have to
look at the rest of its provenance.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.errors import ConfigError
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.provenance import Original, is_replacement, originals_of, set_weight_count
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import Layer, layers_of
from nc_onnx.quantizer.forms import SAFER, Choice
from nc_onnx.quantizer.plan import NodePlan

_Config = TypeVar("_Config", bound=BaseConfig)


def count_weights(model: ir.Model) -> None:
    """Note the size of each layer before an edit, so that it can be reported once it is gone."""
    for node in model.graph.all_nodes():
        if layers := layers_of(node):
            set_weight_count(node, sum(layer.size for layer in layers))


def replaced_layers(node: ir.Node) -> list[Original]:
    """The user's layers that a rewrite replaced by this node. Empty if it is no such layer."""
    if not is_replacement(node) or not layers_of(node):
        return []
    return [original for original in originals_of(node) if original.weights]


def restore_layer_names(editor: GraphEditor) -> None:
    """Name each new layer after the first of the user's layers that it stands for."""
    for node in list(editor.nodes.values()):
        if not (layers := replaced_layers(node)):
            continue
        name = layers[0].name
        if name not in editor.nodes:
            editor.release(name)
            editor.rename(node, name)
        elif not name_of(node).startswith(name):
            # The user's layer became several, and another has its name.
            editor.rename(node, f"{name}_part")


def resolve(model: ir.Model, config: _Config, known: Mapping[str, str]) -> dict[str, _Config | str]:
    """Give each node in the config's scope its own config, or the float type that it keeps.

    Args:
        model: The float graph as it stands now.
        config: Holds the selectors.
        known: The operator types of further nodes that a selector may name, by name.
    """
    nodes = list(model.graph.all_nodes())
    types = {**known, **{name_of(node): node.op_type for node in nodes}}
    originals = originals_of(*filter(is_replacement, nodes))
    types.update((original.name, original.op_type) for original in originals)
    chosen = config.resolve(types)
    resolved = {}
    for node in nodes:
        name = name_of(node)
        own = _inherited(node, chosen, config) if is_replacement(node) else chosen.get(name)
        if own is not None:
            resolved[name] = own
    return resolved


def _inherited(
    node: ir.Node, chosen: Mapping[str, _Config | str], config: _Config
) -> _Config | str | None:
    """What a new node gets from the config's choices for the nodes that it stands for."""
    layers = replaced_layers(node)
    # A layer that took in a bias or a Reshape is still selected as the layer was.
    originals = layers or originals_of(node)
    choices = [chosen.get(original.name) for original in originals]
    if float_types := [choice for choice in choices if isinstance(choice, str)]:
        return "fp32" if "fp32" in float_types else float_types[0]
    first = choices[0]
    others = [x for x, choice in zip(originals, choices, strict=True) if choice != first]
    if not layers:
        return chosen.get(name_of(node)) if others or first is None else first
    if others:
        raise ConfigError(
            f"A rewrite merged {layers[0].name!r} and {others[0].name!r} into one node, but "
            f"{config.name} treats them differently. Give both the same settings, or leave one "
            "out of that rewrite's selection."
        )
    return first


def choice_by_node(layers: list[Layer], choice: Choice) -> dict[str, str | NodePlan]:
    """Apply each form that names one of the user's layers to all the nodes that stand for it.

    A merged layer that gets several forms takes the safest. A NodePlan is made for one node, and
    stays with the name that it has.
    """
    nodes_for = defaultdict[str, list[str]](list)
    for layer in layers:
        for original in replaced_layers(layer.node):
            nodes_for[original.name].append(layer.name)
    by_node: dict[str, str | NodePlan] = {}
    for name, form in choice.items():
        for node in nodes_for.get(name, [name]) if isinstance(form, str) else [name]:
            if node not in by_node or _safety(form) > _safety(by_node[node]):
                by_node[node] = form
    return by_node


def _safety(form: str | NodePlan) -> int:
    """A number that is larger for a safer form. SAFER lists the safest first."""
    return len(SAFER) - SAFER.index(form) if isinstance(form, str) and form in SAFER else 0
