"""What a staged algorithm is given: the graph, the plan, the samples and their statistics."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, TypeVar

import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Need
from nc_onnx.calibration.sweep import Sweep
from nc_onnx.config import BaseConfig
from nc_onnx.errors import DataError
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import Layer, find_layers
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.plan import NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.runtime.data import Samples
from nc_onnx.runtime.session import RuntimeOptions

_Config = TypeVar("_Config", bound=BaseConfig)


class Claim(IntEnum):
    """How strongly a config asks for a node. The stronger claim wins; of equal ones, the first."""

    IMPLIED = 0  # what an algorithm does with the nodes that no other config plans
    EXCLUDED = 1
    ORDINARY = 2
    NAMED = 3


class Context:
    """One quantization run. `model` is a normalised private copy, and is float until the end."""

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        samples: Samples | None,
        runtime: RuntimeOptions,
        calibrator: Calibrator,
    ) -> None:
        self.model, self.target, self.runtime = model, target, runtime
        #: The samples to fit to. Those held out for verification are not among them.
        self.samples = samples
        self.calibrator = calibrator
        self.plan = Plan(target)
        #: The configs of all the algorithms in this run.
        self.configs: list[BaseConfig] = []
        #: Sentences for the report: what was chosen and why, and what the user must know.
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._claims: dict[str, tuple[Claim, str]] = {}

    def scratch(self) -> Context:
        """The same graph and samples with an empty plan, to try decisions out on."""
        return Context(self.model, self.target, self.samples, self.runtime, self.calibrator)

    def layers(self) -> list[Layer]:
        """Every node with a constant weight, as the graph stands now."""
        return find_layers(self.model)

    def resolve(self, config: _Config) -> dict[str, _Config | str]:
        """Each node that `config` covers: its own config, or "fp32", "fp16" or "bf16"."""
        present = {name_of(node): node.op_type for node in self.model.graph.all_nodes()}
        chosen = config.resolve({**self.model.meta.get("original_nodes", {}), **present})
        return {name: chosen[name] for name in present if name in chosen}

    def select(self, config: _Config) -> list[tuple[Layer, _Config]]:
        """The layers that `config` covers and does not exclude, each with its own config."""
        chosen = self.resolve(config)
        pairs = ((layer, chosen.get(layer.name, "fp32")) for layer in self.layers())
        return [(layer, local) for layer, local in pairs if not isinstance(local, str)]

    def assign(
        self, name: str, plan: NodePlan, config: BaseConfig, claim: Claim = Claim.ORDINARY
    ) -> None:
        """Plan the node `name` on behalf of `config`, unless another has an equal claim or more."""
        if name not in self._claims or claim > self._claims[name][0]:
            self._claims[name] = claim, config.name
            self.plan.nodes[name] = plan

    def owner(self, name: str) -> str | None:
        """The algorithm whose plan for this node won."""
        return self._claims[name][1] if name in self._claims else None

    def statistics(self, needs: Iterable[Need]) -> dict[Need, Any]:
        """Summaries of float tensors. The model runs only for those not yet collected."""
        return self.calibrator.get(needs)

    def require_samples(self, algorithm: str) -> Samples:
        if self.samples is None:
            raise DataError(f"{algorithm} needs calibration samples: pass data= (--data).")
        return self.samples

    def sweep(self, algorithm: str, *, quantized: bool = False) -> Sweep:
        """A block-by-block pass over the samples.

        With `quantized`, each block runs as the plan says at the time that block is reached.
        """

        def quantize_piece(piece: ir.Model) -> None:
            apply_plan(piece, self.plan)

        samples = self.require_samples(algorithm)
        return Sweep(self.model, samples, self.runtime, quantize_piece if quantized else None)
