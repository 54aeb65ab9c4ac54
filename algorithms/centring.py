"""Centring: take the mean out of a matrix product's input, and add its product to the bias.

A product x W + b equals (x - m) W + (b + m W). The part m that all rows share then neither takes up
the range of the rounded input, nor multiplies the error of the rounded weight. The mean is
subtracted in a constant that the graph adds already, such as a norm's shift.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nc_onnx import register_config
from nc_onnx.plugin import (
    Array,
    Context,
    GraphEditor,
    Layer,
    LayerConfig,
    Stage,
    add_to_bias,
    array_of,
    constants,
    is_op,
    name_of,
    register_stage,
)

from ._attention import averages_values, path_from_values
from ._balancing import balanced_noise, channel_gains
from ._families import products_of
from ._norms import bias_of_sum, gain_and_shift, is_norm, is_skip_norm
from ._row_scales import sampled_rows

#: A constant that is added to each row: a layer's bias, or a node and the position of its input.
_Offset = Layer | tuple[ir.Node, int]


@register_config(algo_name="centring", priority=82)
@dataclass(kw_only=True)
class CentringConfig(LayerConfig):
    """A float rewrite that moves the mean of a product's input into its bias. It needs data."""


@dataclass(eq=False)
class _Site:
    """A place where a constant can be taken out of some tensors, and put back after them."""

    #: The constant that the mean is subtracted from.
    source: _Offset
    channels: int
    #: The tensors whose rows then lack the mean.
    tensors: list[ir.Value] = field(default_factory=list)
    #: The products that read those tensors.
    readers: list[Layer] = field(default_factory=list)
    #: The constants that put the mean back into a residual sum.
    restorers: list[_Offset] = field(default_factory=list)


@register_stage("centring", Stage.REWRITE)
def centre_inputs(context: Context, config: CentringConfig) -> None:
    """Centre the inputs whose rounding noise that lowers, as measured on the samples."""
    context.require_samples(config.name)
    # One config's exclusion may only hand a layer to another.
    excluded = context.excluded()
    layers = [
        layer
        for layer in products_of(layer for layer, _ in context.select(config))
        if layer.input_axis == -1 and (layer.name not in excluded or context.form(layer).weight)
    ]
    sites = list(_SiteFinder(layers).sites(context.model))
    means = _means_to_move(context, sites) if sites else {}
    if not means:
        if context.configs == [config]:
            context.warnings.append("centring changed nothing: no input has a mean worth moving.")
        context.withdraw(config)
        return
    changes: dict[_Offset, Array] = defaultdict(lambda: np.zeros((), np.float32))
    for site, mean in means.items():
        changes[site.source] = changes[site.source] - mean
        for offset in site.restorers:
            changes[offset] = changes[offset] + mean
        for layer in site.readers:
            alpha = layer.node.attributes.get_float("alpha", 1.0)
            changes[layer] = changes[layer] + alpha * (layer.matrix() @ mean)
        _update_statistics(context, site, mean)
    _add_to_offsets(context, changes)
    count = sum(len(site.readers) for site in means)
    context.notes.append(f"The mean of the input is moved into the bias of {count} layer(s).")


def _means_to_move(context: Context, sites: list[_Site]) -> dict[_Site, Array]:
    """The mean of each site's rows, for the sites that gain enough without it.

    A site that the samples do not reach follows one whose reader has the same weight. The two
    branches of a merged decoder share their rounded weights, so they must be centred alike.
    """
    # The other readers of a site see the same rows as its first, or a few of them.
    by_reader = {site.readers[0]: site for site in sites}
    measured = {
        by_reader[layer]: _mean_to_move(by_reader[layer], rows)
        for layer, rows in sampled_rows(context, "centring", by_reader)
        if len(rows) >= constants.ROWS_FOR_A_MEAN
    }
    by_weight = {x.key: mean for site, mean in measured.items() for x in site.readers}
    means = {site: measured.get(site, by_weight.get(site.readers[0].key)) for site in sites}
    return {site: mean for site, mean in means.items() if mean is not None}


def _mean_to_move(site: _Site, rows: Array) -> Array | None:
    """The mean of a site's rows, or None if taking it out gains too little or hurts some rows."""
    mean: Array = rows.mean(axis=0, dtype=np.float64)
    gains = np.sum([channel_gains(layer) for layer in site.readers], axis=0)
    before = balanced_noise(rows, gains)
    after = balanced_noise(rows - mean, gains)
    # A product without a bias gets an Add, which costs about as much as a smoothing Mul.
    is_free = all(layer.bias_slot for layer in site.readers)
    least_gain = constants.WORTH_FOLDING if is_free else constants.WORTH_A_MUL
    share = after.sum() / before.sum() if before.any() else 1.0
    is_worth = share < 1 - least_gain
    # The more that all rows gain together, the more a single one may lose.
    spares_all = (share * after <= before * constants.MOST_NOISE_FROM_CENTRING).all()
    return mean.astype(np.float32) if is_worth and spares_all else None


def _update_statistics(context: Context, site: _Site, mean: Array) -> None:
    changed = [*site.tensors, *(layer.node.outputs[0] for layer in site.readers)]
    changed += [offset.output for offset in site.restorers if isinstance(offset, Layer)]
    context.calibrator.changed(mean.tobytes().hex(), map(name_of, changed))


def _add_to_offsets(context: Context, changes: Mapping[_Offset, Array]) -> None:
    editor = GraphEditor(context.model)
    for offset, change in changes.items():
        if isinstance(offset, Layer):
            add_to_bias(editor, offset, change)
            continue
        node, index = offset
        old = array_of(node.inputs[index]) if index < len(node.inputs) else None
        new = change if old is None else old + change
        editor.rewire(node, index, editor.constant(f"{node.name}_centred", new))
    editor.commit()
    editor.prune()


class _SiteFinder:
    """Finds the sites whose readers are all among some matrix products."""

    def __init__(self, layers: list[Layer]) -> None:
        self._by_node = {layer.node: layer for layer in layers}
        self._by_output = {layer.output: layer for layer in layers if layer.bias_slot}

    def sites(self, model: ir.Model) -> Iterator[_Site]:
        for node in model.graph.all_nodes():
            site = self._starting_at(node)
            if site is not None and self._follow(site, node.outputs[0]) and site.readers:
                yield site

    def _starting_at(self, node: ir.Node) -> _Site | None:
        """An empty site, if the node adds a constant to each row that it writes, or can do so."""
        if node.outputs and (layer := self._by_output.get(node.outputs[0])):
            return _Site(layer, layer.rows)
        if is_norm(node) and node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
            gain, shift = gain_and_shift(node)
            vectors = [array_of(node.inputs[index]) for index in (gain, shift) if index]
            if node.attributes.get_int("axis", -1) == -1 and all(map(_is_vector, vectors)):
                return _Site((node, gain + 1), np.size(np.asarray(vectors[0])))
        if is_op(node, "Add"):  # as at the end of a norm that is written out
            for index, value in enumerate(node.inputs):
                if _is_vector(vector := array_of(value)):
                    return _Site((node, index), np.size(np.asarray(vector)))
        return None

    def _follow(self, site: _Site, start: ir.Value) -> bool:
        """Add all that depends on `start` to the site. Returns whether each use can be mended."""
        waiting = [start]
        for value in waiting:
            if value.is_graph_output():
                return False
            site.tensors.append(value)
            for node, index in value.uses():
                layer = self._by_node.get(node)
                if layer is not None and index == 0 and layer.columns == site.channels:
                    site.readers.append(layer)
                elif restorer := self._restorer(node, index, site.channels):
                    site.restorers.append(restorer)
                elif index == 0 and (path := self._path_keeping_rows(node, site.channels)):
                    site.tensors.extend(path[:-1])
                    waiting.append(path[-1])
                elif not is_op(node, "Shape"):
                    return False
        return True

    def _restorer(self, node: ir.Node, index: int, channels: int) -> _Offset | None:
        """If the node sums its input `index` and another, a constant that only that sum holds."""
        if not (is_op(node, "Add") or is_skip_norm(node)) or index > 1:
            return None
        other = node.inputs[1 - index]
        if other is not None and len(other.uses()) == 1 and not other.is_graph_output():
            layer = self._by_output.get(other)
            if layer is not None and layer.rows == channels:
                return layer
        bias = bias_of_sum(node) if is_skip_norm(node) else None
        return (node, bias) if bias and _is_vector(array_of(node.inputs[bias])) else None

    def _path_keeping_rows(self, node: ir.Node, channels: int) -> list[ir.Value]:
        """The tensors from the node's output on, if the last has only rows of its first input.

        An attention gives averages of those rows, which keep a constant as well.
        """
        result = node.outputs[0]
        if path := path_from_values(node, channels):
            return path if averages_values(path) else []
        if is_op(node, "Reshape"):
            # Each product that reads it has as many channels, so the rows have stayed whole.
            readers = result.consumers()
            is_kept = all(each in self._by_node or is_op(each, "Shape") for each in readers)
            return [result] if is_kept else []
        shape = node.inputs[0].shape if node.inputs[0] is not None else None
        if is_op(node, "Gather") and shape is not None:
            is_kept = node.attributes.get_int("axis", 0) % len(shape) < len(shape) - 1
            return [result] if is_kept else []
        return []


def _is_vector(array: Array | None) -> bool:
    return array is not None and array.ndim == 1 and len(array) > 1 and array.dtype == np.float32
