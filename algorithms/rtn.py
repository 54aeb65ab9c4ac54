"""Round to nearest: weight-only quantization that needs no data."""

from nc_onnx.plugin import Stage, plan_weight_only, register_stage, require_effect

register_stage("rtn", Stage.PLAN)(plan_weight_only)
register_stage("rtn", Stage.ADJUST)(require_effect)
