"""A plugin that rounds each layer to give the float outputs on the quantized model's inputs."""

import numpy as np

from nc_onnx import plugin as nc
from nc_onnx import register_config
from nc_onnx_algorithms import gptq_solve


@register_config(algo_name="propagate")
class PropagateConfig(nc.WeightOnlyConfig):
    holds_out_samples = True
    damping: float = 0.05


@nc.register_stage("propagate", nc.Stage.PLAN)
def plan(context, config):
    nc.plan_weight_only(context, config, implied=True)


@nc.register_stage("propagate", nc.Stage.ROUND)
def propagate(context, config):
    layers = [layer for layer, _ in context.select(config) if nc.fittable(context, layer)]
    for layer, moments in nc.layer_moments(context, "propagate", layers, quantized=True):
        typical = sum(np.einsum("gkk->gk", block).mean() for _, block in moments.blocks[:1])
        goal = moments.corrected(layer.matrix(), config.damping * typical + 1e-8)
        context.set_weight(layer, gptq_solve(goal, moments, context.plan.weight_spec(layer)))
