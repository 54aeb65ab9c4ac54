"""Round to nearest: weight-only quantization that needs no data."""

from nc_onnx.plugin import Stage, register_stage

from ._planning import plan_weight_only, require_effect

register_stage("rtn", Stage.PLAN)(plan_weight_only)
register_stage("rtn", Stage.ADJUST)(require_effect)
