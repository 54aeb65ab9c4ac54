"""Tell the judge what kind an output is. Searches then steer by it, and the report follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from nc_onnx import BaseConfig, register_config
from nc_onnx.plugin import Stage, register_stage

from .static_quant import plan_static_if_alone


@register_config(algo_name="judge")
@dataclass(kw_only=True)
class JudgeConfig(BaseConfig):
    """State the kinds of outputs, such as "logits". Add it to a quantizing config."""

    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list", "output_kinds")

    #: By exact output name. The other outputs' kinds are recognised.
    output_kinds: Mapping[str, str] | None = None


# The run's settings read the kinds, so this is the only step.
register_stage("judge", Stage.PLAN)(plan_static_if_alone)
