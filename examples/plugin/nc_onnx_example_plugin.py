"""One algorithm in each form. After `pip install examples/plugin`:

nc-onnx quantize model.onnx -o out.onnx --algo prune --algo rtn --set fraction=0.2
nc-onnx quantize model.onnx -o out.onnx --algo rtn --algo clip_search --data samples/
"""

from dataclasses import dataclass

import numpy as np
import onnx

from nc_onnx import BaseConfig, ConfigError, ONNXModel, register_algo, register_config
from nc_onnx.plugin import (
    Context,
    Layer,
    LayerKind,
    Need,
    Stage,
    fit_scales,
    name_of,
    register_stage,
    round_weight,
)
from nc_onnx.utility import get_model_info

# The plain form: a function from a ModelProto to a ModelProto.


@register_config(algo_name="prune")
@dataclass
class PruneConfig(BaseConfig):
    """Set the smallest weights of each layer to zero."""

    fraction: float = 0.1

    def validate(self) -> None:
        self.require(0 <= self.fraction < 1, "fraction", "at least 0 and below 1")


@register_algo("prune")
def prune(model: onnx.ModelProto, quant_config: PruneConfig) -> onnx.ModelProto:
    pruned = ONNXModel(onnx.ModelProto())
    pruned.model.CopyFrom(model)
    configs = quant_config.to_config_mapping(get_model_info(model, ["Conv", "Gemm", "MatMul"]))
    for node in pruned.nodes():
        config = configs.get((node.name, node.op_type))
        if config and (tensor := pruned.get_initializer(node.input[1])):
            weight = onnx.numpy_helper.to_array(tensor)
            threshold = np.quantile(np.abs(weight), config.fraction)
            pruned.set_initializer(tensor.name, np.where(np.abs(weight) < threshold, 0, weight))
    return pruned.model


# The staged form: a step that shares the graph, the plan and the calibration with the others.


@register_config(algo_name="clip_search")
@dataclass
class ClipSearchConfig(BaseConfig):
    """Clip each weight's range where that lowers the error on its most active inputs."""


def _input_channels(layer: Layer) -> Need:
    return Need(name_of(layer.input), "channels", layer.input_axis)


def _needs(context: Context, config: ClipSearchConfig) -> dict[Need, list[Layer]]:
    readers: dict[Need, list[Layer]] = {}
    for layer, _ in context.select(config):
        if layer.kind in (LayerKind.LINEAR, LayerKind.CONV) and layer.groups == 1:
            readers.setdefault(_input_channels(layer), []).append(layer)
    return readers


@register_stage("clip_search", Stage.ROUND, needs=_needs)
def clip_search(context: Context, config: ClipSearchConfig) -> None:
    if not any(context.plan.weight_spec(layer) for layer in context.layers()):
        raise ConfigError("clip_search refines another algorithm. Add rtn or static_quant to it.")
    readers = _needs(context, config)
    for need, summary in context.statistics(readers).items():
        for layer in readers[need]:
            if (spec := context.plan.weight_spec(layer)) and summary.usable:
                matrix, energy = layer.matrix(), summary.mean_square
                importance = np.repeat(energy, layer.columns // len(energy))
                scales = fit_scales(matrix, spec, importance)
                context.set_weight(layer, round_weight(matrix, spec, scales))
