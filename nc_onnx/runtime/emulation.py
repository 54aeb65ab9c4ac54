"""Run a quantized model as its target would, whatever machine this is."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import onnxruntime as ort

from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.true_half import computes_in_half, with_true_half
from nc_onnx.graph.values import is_op, is_random
from nc_onnx.ops.table import Role, operator_of
from nc_onnx.ops.targets import Target
from nc_onnx.runtime.kernels import Kernel, layer_kernels
from nc_onnx.runtime.providers import CPU, provider_name
from nc_onnx.runtime.session import Optimization, RuntimeOptions, Session


class Runtime:
    """onnxruntime, set up to give a target's numbers. With no target, as users run it here.

    Without VNNI, the CPU provider's kernels saturate on full-range weights. A processor that was
    promised such weights does not, and an accelerator runs no fused kernels of that provider.
    That provider hides float16 overflow by computing in float32, so such results are rounded.
    Every session draws the same random numbers.

    Searches all measure through this class, so that a model does not depend on what is installed.
    A target's subclass gives the report its figures.
    """

    #: How the outputs that `open_float` adds are named.
    WATCHED = "nc_onnx.condition."
    product = "onnxruntime"
    #: How many times longer a run takes than the float model's. Verification takes fewer samples.
    slowness = 1

    def __init__(
        self,
        options: RuntimeOptions,
        target: Target | None = None,
    ) -> None:
        #: `plain` is how the user asked for models to be run.
        self.plain = options
        self.target = target
        provider = provider_name(options.providers[0])
        #: Where the figures come from, for the report.
        self.name = f"onnxruntime {ort.__version__} on {provider}"
        self._on_cpu = on_cpu = provider == CPU
        is_foreign = on_cpu and target is not None and not target.onnxruntime_cpu
        is_exact = on_cpu and target is not None and not target.setting(None, "reduce_range")
        self.options = replace(options, exact_products=is_exact)
        self._level: Optimization = "basic" if is_foreign else "all"

    @property
    def is_emulated(self) -> bool:
        return self.options != self.plain or self._level != "all"

    @property
    def stands_in(self) -> bool:
        """Whether this gives only the numbers of another runtime, and not its kernels or speed."""
        return self._level != "all"

    @property
    def has_speed(self) -> bool:
        return not self.stands_in

    def of_target(self) -> Runtime:
        """The target's own, unless the user named providers. ImportError if it is not installed."""
        own = self.target.runtime if self.target and self._on_cpu else None
        if own is None:
            return self
        cls = pkgutil.resolve_name(own) if isinstance(own, str) else own
        runtime: Runtime = cls(self.plain, self.target)
        return runtime

    def to_time(self, models: Sequence[ir.Model], opened: Sequence[Session]) -> Sequence[Session]:
        """Sessions of the float and the quantized model, given those that are judged."""
        is_altered = self.is_emulated or self._hides_half(models[1])
        return (opened[0], self.open_plain(models[1])) if is_altered else opened

    def _hides_half(self, model: ir.Model) -> bool:
        return self._on_cpu and computes_in_half(model)

    def kernels(self, model: ir.Model) -> dict[str, Kernel]:
        """What runs each weighted node, by its name, as far as that is known."""
        return {} if self.stands_in else layer_kernels(model, self.plain)

    def warnings(self, model: ir.Model) -> list[str]:
        return []

    def open(self, model: ir.Model) -> Session:
        model = with_true_half(model) if self._hides_half(model) else model
        return Session(seeded(model), self.options, optimization=self._level)

    def open_plain(self, model: ir.Model) -> Session:
        return Session(seeded(model), self.plain)

    def open_float(self, model: ir.Model) -> Session:
        """The float model, which also gives the condition of each of its `weighted_branches`."""
        if weighted_branches(model):
            model = copy_model(model)
            for number, (node, _) in enumerate(weighted_branches(model)):
                seen = ir.Value(
                    name=f"{self.WATCHED}{number}", type=ir.TensorType(ir.DataType.BOOL)
                )
                model.graph.append(ir.node("Identity", node.inputs, outputs=[seen]))
                model.graph.outputs.append(seen)
        return self.open_plain(model)


def weighted_branches(model: ir.Model) -> list[tuple[ir.Node, set[bool]]]:
    """The main graph's If nodes, each with the conditions under which it runs any layer."""

    def has_layers(node: ir.Node, side: bool) -> bool:
        body = node.attributes["then_branch" if side else "else_branch"].as_graph()
        return any(operator_of(inner).role is Role.WEIGHTED for inner in body.all_nodes())

    choices = (node for node in model.graph if is_op(node, "If"))
    found = ((node, {side for side in (True, False) if has_layers(node, side)}) for node in choices)
    return [(node, sides) for node, sides in found if sides]


def seeded(model: ir.Model) -> ir.Model:
    """The model, or a copy if its random operators need a seed.

    All get the same one, because neither their names nor their order survives every quantizer.
    """

    def unseeded(model: ir.Model) -> list[ir.Node]:
        graphs = (model.graph, *(function.graph for function in model.functions.values()))
        nodes = (node for graph in graphs for node in graph.all_nodes())
        may_draw = (n for n in nodes if is_random(n) or (is_op(n, "Dropout") and len(n.inputs) > 2))
        return [node for node in may_draw if not node.domain and "seed" not in node.attributes]

    if unseeded(model):
        for node in unseeded(model := copy_model(model)):
            kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes.add(kind("seed", 1))
    return model
