"""What a staged algorithm is given: the graph, the plan, the samples and their statistics."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.statistics import Need
from nc_onnx.calibration.sweep import Sweep
from nc_onnx.config import BaseConfig
from nc_onnx.errors import DataError
from nc_onnx.graph.spill import stash
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import QuantizedWeight
from nc_onnx.ops.layers import Layer, find_layers
from nc_onnx.ops.targets import Target
from nc_onnx.quantizer.placement import place_activations
from nc_onnx.quantizer.plan import NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.quantizer.ties import keep_tied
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
        original_nodes: Mapping[str, str],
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
        self._original_nodes = original_nodes
        self._unsettled: Plan | None = None
        self._claims: dict[str, tuple[Claim, str]] = {}

    def scratch(self) -> Context:
        """The same graph and samples with an empty plan, to try decisions out on."""
        return Context(
            self.model,
            self.target,
            self.samples,
            self.runtime,
            self.calibrator,
            self._original_nodes,
        )

    def layers(self) -> list[Layer]:
        """Every node with a constant weight, as the graph stands now."""
        return find_layers(self.model)

    def resolve(self, config: _Config) -> dict[str, _Config | str]:
        """Each node that `config` covers: its own config, or "fp32", "fp16" or "bf16"."""
        present = {name_of(node): node.op_type for node in self.model.graph.all_nodes()}
        chosen = config.resolve({**self._original_nodes, **present})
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

    def set_constant(self, node: ir.Node, index: int, array: Array) -> None:
        """Give a float constant of the graph new values, for this one input only."""
        old = node.inputs[index]
        assert old is not None
        values = stash(self.model, np.asarray(array, np.float32, order="C"))
        value = old
        if len(old.uses()) > 1 or old.is_graph_output() or not old.is_initializer():
            name = f"{old.name}_for_{node.name}_{index}"
            value = ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT))
            node.replace_input_with(index, value)
        value.const_value = ir.Tensor(values, name=value.name)
        value.shape = value.const_value.shape
        if value is not old:
            self.model.graph.register_initializer(value)

    def set_weight(self, layer: Layer, weight: QuantizedWeight) -> None:
        """Fix a layer's integers. A huge model's wait on disk."""
        self.plan.set_weight(layer, weight, partial(stash, self.model))

    def statistics(self, needs: Iterable[Need], at_most: int | None = None) -> dict[Need, Any]:
        """Summaries of float tensors. The model runs only for those not yet collected.

        `at_most` limits the samples, for summaries that need not be exact.
        """
        if at_most is not None and self.samples is not None and len(self.samples) > at_most:
            return self.calibrator.on_fewer(self.few_samples("statistics", at_most)).get(needs)
        return self.calibrator.get(needs)

    def require_samples(self, algorithm: str) -> Samples:
        if self.samples is None:
            raise DataError(f"{algorithm} needs calibration samples: pass data= (--data).")
        return self.samples

    def few_samples(self, algorithm: str, count: int) -> Samples:
        """At most `count` of the samples, evenly spaced."""
        samples = self.require_samples(algorithm)
        count = min(count, len(samples))
        return samples.subset([index * len(samples) // count for index in range(count)])

    def settle(self, changes: Mapping[str, NodePlan] | None = None) -> None:
        """Fix which activations are integers, and their scales. The ROUND stage ends with this.

        A later step may settle again with `changes`, which replace those of earlier calls.
        """
        if self._unsettled is None:
            self._unsettled = copy.copy(self.plan)
        first, plan = self._unsettled, self.plan
        plan.nodes, plan.activations = {**first.nodes, **(changes or {})}, dict(first.activations)
        stale = "Bias corrections were dropped: layers were raised after they had been fitted."
        if changes and first.bias_shifts and stale not in self.warnings:
            self.warnings.append(stale)
        plan.bias_shifts = {} if changes else first.bias_shifts
        place_activations(self.model, plan, self.calibrator)
        keep_tied(self.model, plan)

    def sweep(
        self, algorithm: str, *, quantized: bool = False, samples: Samples | None = None
    ) -> Sweep:
        """A block-by-block pass over the samples.

        With `quantized`, each block runs as the plan says at the time that block is reached.
        """

        def quantize_piece(piece: ir.Model) -> None:
            apply_plan(piece, self.plan)

        if quantized or samples is not None:
            samples = samples or self.require_samples(algorithm)
            return Sweep(self.model, samples, self.runtime, quantize_piece if quantized else None)
        samples = self.require_samples(algorithm)
        return Sweep(self.model, samples, self.runtime, calibrator=self.calibrator)
