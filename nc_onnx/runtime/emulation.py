"""Run a quantized model as its target would, whatever machine this is."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.true_half import computes_in_half, with_true_half
from nc_onnx.graph.values import is_op, is_random
from nc_onnx.ops.table import Role, operator_of
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.kernels import Kernel, layer_kernels
from nc_onnx.runtime.profiling import OperatorTimes, operator_times
from nc_onnx.runtime.providers import CPU, provider_name
from nc_onnx.runtime.session import Optimization, RuntimeOptions, Session


class Runtime:
    """The place where models are run and measured. This base class emulates a target.

    It sets up onnxruntime to give the target's numbers, in four ways:

    - Integer products do not saturate if the target's do not. On x86 without VNNI, the CPU
      provider's kernels would, on weights of the full range.
    - Q/DQ pairs are not fused into the CPU provider's kernels if another runtime will run them.
    - The results of float16 operators are rounded. The CPU provider computes them in float32,
      which would hide an overflow.
    - Random operators draw the same numbers in every session.

    Every search measures through this class, so that the quantized model does not depend on what
    is installed. Only the report's figures come from the subclass that `Target.runtime` names.

    Args:
        options: How the user asked for models to be run: providers, threads and so on.
        target: The target to emulate. With None, models run as they do for users of this machine.
    """

    #: The prefix of the outputs that `open_float` adds.
    WATCHED = "nc_onnx.condition."
    #: What the report calls this runtime, without a version.
    product = "onnxruntime"
    #: How many times longer a run takes than the float model's. Verification takes fewer samples.
    slowness = 1

    def __init__(self, options: RuntimeOptions, target: Target | None = None) -> None:
        provider = provider_name(options.providers[0])
        #: The options as the user gave them, with nothing emulated.
        self.plain = options
        self.target = target
        #: What the report calls this runtime, with its version and device.
        self.name = f"onnxruntime {ort.__version__} on {provider}"
        self._on_cpu = provider == CPU
        self._level: Optimization = "all"
        never_saturates = False
        if self._on_cpu and target is not None:
            never_saturates = not target.setting(None, "reduce_range")
            if not target.onnxruntime_cpu:
                self._level = "basic"
        #: The options under which onnxruntime gives the target's numbers.
        self.options = replace(options, exact_products=never_saturates)

    @classmethod
    def runs_here(cls) -> bool:
        """Whether this runtime can run models on this kind of machine, once it is installed."""
        return True

    @property
    def stands_in(self) -> bool:
        """Whether this gives only the numbers of another runtime, and not its kernels or speed."""
        return self._level != "all"

    @property
    def has_speed(self) -> bool:
        """Whether times measured here say anything about the target."""
        return not self.stands_in

    def of_target(self) -> Runtime:
        """Return the target's own runtime, or this one if the user named another provider.

        Raises:
            ImportError: The target's runtime is not installed.
        """
        named = self.target.runtime if self.target and self._on_cpu else None
        if named is None:
            return self
        subclass: type[Runtime] = pkgutil.resolve_name(named) if isinstance(named, str) else named
        return subclass(self.plain, self.target) if subclass.runs_here() else self

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        """Return the sessions to time, of the float model and then of the quantized one.

        Args:
            models: The float model and the quantized one.
            opened: Their sessions from `open_float` and `open`, which may be used again.
        """
        is_emulated = self.options != self.plain or self._level != "all"
        if is_emulated or self._hides_half(models[1]):
            return opened[0], self.open_plain(models[1])
        return opened

    def _hides_half(self, model: ir.Model) -> bool:
        return self._on_cpu and computes_in_half(model)

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        """Return the kernel that runs each weighted node of the quantized `model`, by node name.

        A node whose kernel is not known is left out.
        """
        if self.stands_in:
            return {}
        kernels = layer_kernels(model, self.plain)
        if self._on_cpu and _is_arm_without_dot_products():
            for name, kernel in kernels.items():
                if kernel.op_type in ("MatMulNBits", "QMoE"):
                    kernels[name] = replace(kernel, integer=False)
        return kernels

    def operator_times(self, model: ir.Model, feed: Mapping[str, Any], runs: int) -> OperatorTimes:
        """Return the time that each type of operator in the quantized `model` takes on `feed`.

        It is known only on onnxruntime's CPU provider. The profiler writes a file, and so does not
        run in memory-only mode.

        Args:
            model: The quantized model.
            feed: The inputs of each run.
            runs: How often to run it.
        """
        is_own_runtime = self.target is None or self.target.onnxruntime_cpu
        if not (self._on_cpu and is_own_runtime) or self.plain.in_memory:
            return {}
        return operator_times(model, self.plain, feed, runs)

    def warnings(self, model: ir.Model) -> list[str]:
        """Return sentences for the report about what this runtime does badly with `model`."""
        return []

    def open(self, model: ir.Model) -> Session:
        """Return a session that gives the target's numbers for the quantized `model`.

        Raises:
            ModelError: This runtime cannot run the model.
        """
        if self._hides_half(model):
            model = with_true_half(model)
        return Session(seeded(model), self.options, optimization=self._level)

    def open_plain(self, model: ir.Model) -> Session:
        """Return an onnxruntime session of `model` with nothing emulated."""
        return Session(seeded(model), self.plain)

    def open_float(self, model: ir.Model) -> Session:
        """Return a session of the float `model` that also outputs which branches it takes.

        The condition of each of its `weighted_branches` is named `WATCHED` and its number.
        """
        if weighted_branches(model):
            model = copy_model(model)
            for number, (node, _) in enumerate(weighted_branches(model)):
                name = f"{self.WATCHED}{number}"
                condition = ir.Value(name=name, type=ir.TensorType(ir.DataType.BOOL))
                model.graph.append(ir.node("Identity", node.inputs, outputs=[condition]))
                model.graph.outputs.append(condition)
        return self.open_plain(model)


def _is_arm_without_dot_products() -> bool:
    """Whether this processor lacks what onnxruntime's integer kernels for blocks need on Arm."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return "ASIMDDP" in extensions.get("not found", ())


def weighted_branches(model: ir.Model) -> list[tuple[ir.Node, set[bool]]]:
    """Return the main graph's If nodes, each with the conditions under which it runs any layer."""
    found = []
    for node in model.graph:
        if is_op(node, "If"):
            conditions = {condition for condition in (True, False) if _has_layers(node, condition)}
            if conditions:
                found.append((node, conditions))
    return found


def _has_layers(if_node: ir.Node, condition: bool) -> bool:
    body = if_node.attributes["then_branch" if condition else "else_branch"].as_graph()
    return any(operator_of(node).role is Role.WEIGHTED for node in body.all_nodes())


def seeded(model: ir.Model) -> ir.Model:
    """Return the model, or a copy in which its random operators have a seed.

    All get the same one, because neither their names nor their order survives every quantizer.
    """
    if not _unseeded_nodes(model):
        return model
    model = copy_model(model)
    for node in _unseeded_nodes(model):
        attribute_type = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes.add(attribute_type("seed", 1))
    return model


def draws_numbers(model: ir.Model) -> bool:
    """Return whether the model has a random operator, so that equal runs may differ."""
    return bool(_random_nodes(model))


def _unseeded_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in _random_nodes(model) if "seed" not in node.attributes]


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    found = []
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            # Dropout's third input can switch training on.
            may_draw = is_random(node) or (is_op(node, "Dropout") and len(node.inputs) > 2)
            if may_draw and not node.domain:
                found.append(node)
    return found
