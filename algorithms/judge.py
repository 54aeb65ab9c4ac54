"""The `judge` config: the kinds of outputs and the tolerance, for searches and the verdict."""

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
    """State the kinds of outputs, such as "logits", or the tolerance. Add it to another config."""

    model_level_fields: ClassVar[tuple[str, ...]] = ("white_list", "output_kinds", "tolerance")

    #: By exact output name. The other outputs' kinds are recognised.
    output_kinds: Mapping[str, str] | None = None
    #: The share of answers that may change, or the relative error of numbers. It is 0.05 if unset.
    tolerance: float | None = None

    def validate(self) -> None:
        is_share = self.tolerance is None or 0 < self.tolerance < 1
        self.require(is_share, "tolerance", "a share between 0 and 1, such as 0.05 for 5%")


# The run's settings read these fields, so this is the only step.
register_stage("judge", Stage.PLAN)(plan_static_if_alone)
