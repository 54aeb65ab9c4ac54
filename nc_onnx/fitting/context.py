"""What a staged algorithm is given: the graph, the plan, the samples and their statistics."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import onnx_ir as ir

from nc_onnx.calibration.blocks import Walk, by_memory, walk
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.sampled_inputs import FEW_SAMPLES, InputStore, SampledInput
from nc_onnx.calibration.statistics import Need
from nc_onnx.calibration.sweep import Sweep
from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, DataError, suggest
from nc_onnx.fitting import user_names
from nc_onnx.fitting.probing import Probe
from nc_onnx.fitting.settings import Settings
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.edits import set_input_constant
from nc_onnx.graph.provenance import forget_originals
from nc_onnx.graph.spill import stash
from nc_onnx.graph.values import name_of
from nc_onnx.numerics.grid import Array
from nc_onnx.numerics.weights import QuantizedWeight
from nc_onnx.ops.layers import Layer, LayerKind, find_layers
from nc_onnx.precision.budget import Budget
from nc_onnx.precision.costs import Work
from nc_onnx.precision.sizes import SizesCache
from nc_onnx.quantizer.forms import Choice, named_form
from nc_onnx.quantizer.placement import place_activations
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.quantizer import apply_plan
from nc_onnx.quantizer.ties import keep_tied

_Config = TypeVar("_Config", bound=BaseConfig)
OnSet = Callable[[Layer, QuantizedWeight], None]


class Claim(IntEnum):
    """How strongly a config asks for a node. The stronger claim wins; of equal ones, the first."""

    IMPLIED = 0  # what an algorithm does with the nodes that no other config plans
    EXCLUDED = 1
    ORDINARY = 2
    NAMED = 3


@dataclass(frozen=True)
class _Rounding:
    """The arguments of the `Context.rounding` block that is open."""

    skipped: Container[str] = ()
    on_set: OnSet | None = None


class Context:
    """What the steps of one fit share. Each step gets it as its first argument.

    Args:
        model: A private, normalised copy of the float graph.
        settings: The run's target, runtime and options.
        samples: The samples to fit to, if there are any.
        calibrator: Collects and keeps the statistics of the model's tensors.
        original_nodes: The operator type of each node that a selector may name, by name.
        is_scratch: Whether it is made by `scratch`, on the graph of a fit that has begun.
    """

    def __init__(
        self,
        model: ir.Model,
        settings: Settings,
        samples: Samples | None,
        calibrator: Calibrator,
        original_nodes: Mapping[str, str],
        *,
        is_scratch: bool = False,
    ) -> None:
        if not is_scratch:
            # The user's names are those that the model has now, whatever edited it before.
            forget_originals(model)
        self.model = model
        self.settings = settings
        self.target = settings.target
        self.runtime = settings.options
        #: The samples to fit to. Those held out for verification are not among them.
        self.samples = samples
        self.calibrator = calibrator
        self.plan = Plan(self.target)
        #: The configs of all the algorithms in this fit.
        self.configs: list[BaseConfig] = []
        #: Those of them that only decide the layers' forms, such as `static_quant` and `rtn`.
        self.quantizers: list[BaseConfig] = []
        #: Sentences for the report that say what was chosen, and why.
        self.notes: list[str] = []
        #: For each rewrite rule that has acted, by name, the number of places.
        self.rewrites: dict[str, int] = {}
        #: What `offer` has collected: each sentence, with the step that it speaks of.
        self.offers: dict[str, Callable[[Context], object]] = {}
        #: Sentences for the report's warnings.
        self.warnings: list[str] = []
        #: Whether some algorithm will fit the weights' rounding to the samples.
        self.fits_rounding = False
        #: Whether other models of a folder are quantized with this one, and may share its weights.
        self.has_siblings = settings.siblings is not None
        #: What FINISH steps will add to the file. A search within a size leaves room for it.
        self.finishing_bytes = 0
        #: What the search for forms keeps to. `limit` sets it.
        self.budget = Budget()
        #: Operator types by node name, before normalising folded any node away.
        self._original_nodes = original_nodes
        #: The plan as it was before `settle`, once that has run.
        self._unsettled: Plan | None = None
        self._claims: dict[str, tuple[Claim, str]] = {}
        #: During the rewrites: how to plan a scratch context, and the one that was so planned.
        self._plan_all: Callable[[Context], None] | None = None
        self._preview: Context | None = None
        self._rounding = _Rounding()
        self._sizes = SizesCache()
        self._inputs = InputStore(self.runtime.in_memory)
        self._probe: Probe | None = None

    @property
    def accurate_db(self) -> float:
        """The loss, in dB, at which a model can be expected to meet the run's tolerance."""
        return self.settings.accurate_db

    def scratch(self) -> Context:
        """A context with the same graph and samples and an empty plan, to try decisions out on."""
        nodes = self._original_nodes
        scratch = Context(
            self.model, self.settings, self.samples, self.calibrator, nodes, is_scratch=True
        )
        scratch._sizes = self._sizes
        return scratch

    def fork(self, model: ir.Model) -> Context:
        """A copy of this context as it was before `settle`, on `model`: its graph or a copy."""
        plan = self._unsettled or self.plan
        fork = copy.copy(self)
        fork.model = model
        fork._unsettled = None
        fork._claims = dict(self._claims)
        fork.notes = list(self.notes)
        fork.rewrites = dict(self.rewrites)
        fork.offers = {}
        fork._probe = None
        fork.warnings = list(self.warnings)
        fork.plan = replace(
            plan,
            nodes=dict(plan.nodes),
            activations=dict(plan.activations),
            activation_overrides=dict(plan.activation_overrides),
            bias_shifts=dict(plan.bias_shifts),
            fitted_weights=dict(plan.fitted_weights),
        )
        return fork

    @contextlib.contextmanager
    def previewing(self, plan_all: Callable[[Context], None]) -> Iterator[None]:
        """Inside this block, `form` answers from a scratch context that `plan_all` has planned."""
        self._plan_all = plan_all
        try:
            yield
        finally:
            self._plan_all = None
            self._preview = None

    @contextlib.contextmanager
    def rounding(self, skipped: Container[str], on_set: OnSet | None = None) -> Iterator[None]:
        """Inside this block, `select` leaves out the layers whose weights are rounded already.

        Args:
            skipped: The names of those layers.
            on_set: Called with each weight that a step sets.
        """
        self._rounding = _Rounding(skipped, on_set)
        try:
            yield
        finally:
            self._rounding = _Rounding()

    @contextlib.contextmanager
    def editing(self) -> Iterator[GraphEditor]:
        """Give an editor of the graph, for a REWRITE or FINISH step that replaces nodes.

        When the block ends, its edits are committed and unused nodes are removed. A new layer that
        stands for the user's layers then takes the name of the first.
        """
        user_names.count_weights(self.model)
        editor = GraphEditor(self.model)
        yield editor
        editor.commit()
        editor.prune()
        user_names.restore_layer_names(editor)

    def withdraw(self, config: BaseConfig) -> None:
        """Leave `config`, a rewrite that changed nothing, out of the recipe, unless it is all."""
        self.configs = [other for other in self.configs if other is not config] or self.configs

    def layers(self) -> list[Layer]:
        """Every node with a constant weight, as the graph stands now."""
        return find_layers(self.model)

    def resolve(self, config: _Config) -> dict[str, _Config | str]:
        """Each node that `config` covers: its own config, or "fp32", "fp16" or "bf16"."""
        return user_names.resolve(self.model, config, self._original_nodes)

    def select(self, config: _Config) -> list[tuple[Layer, _Config]]:
        """The layers that `config` covers and does not exclude, each with its own config."""
        chosen = self.resolve(config)
        layers = (x for x in self.layers() if x.name not in self._rounding.skipped)
        pairs = ((layer, chosen.get(layer.name, "fp32")) for layer in layers)
        return [(layer, local) for layer, local in pairs if not isinstance(local, str)]

    def excluded(self) -> set[str]:
        """The nodes that some config of the run keeps in a float type.

        A node that one quantizer of a sum excludes and another covers is not among them, since
        the other one quantizes it.
        """
        kept: set[str] = set()
        passed_over: set[str] = set()
        covered: set[str] = set()
        for config in self.configs:
            is_quantizer = any(config is other for other in self.quantizers)
            for name, local in self.resolve(config).items():
                if isinstance(local, str):
                    (passed_over if is_quantizer and local == "fp32" else kept).add(name)
                elif is_quantizer:
                    covered.add(name)
        return kept | (passed_over - covered)

    def form(self, layer: Layer) -> NodePlan:
        """The form that a layer has or, before the PLAN stage, is going to get."""
        if self._plan_all and self._preview is None:
            self._preview = self.scratch()
            self._preview.configs = self.configs
            self._plan_all(self._preview)
        return (self._preview or self).plan.nodes.get(layer.name, NodePlan(Mode.FLOAT))

    def choose(self, choice: Choice) -> None:
        """Give layers other forms.

        Args:
            choice: For each layer's name, "blockwise", "float_compute", "fp32" or a NodePlan.
        """
        layers = {layer.name: layer for layer in self.layers()}
        for name, form in user_names.choice_by_node(list(layers.values()), choice).items():
            if name not in layers and (isinstance(form, str) or name not in self.plan.nodes):
                hint = suggest(name, layers)
                raise ConfigError(f"The model has no weighted node {name!r}. {hint}")
            if isinstance(form, str):
                form = named_form(layers[name], form, self.target)
            self.plan.nodes[name] = form

    def limit(
        self,
        layers: Iterable[Layer],
        *,
        max_input_noise: float | None = None,
        max_share: float = 1.0,
        max_loss: float | None = None,
        max_bytes: int | None = None,
        max_float_share: float = Budget.max_float_share,
        weigh: bool = False,
    ) -> None:
        """Have the forms of some layers searched, as `mixed_precision` does.

        Args:
            layers: The layers whose forms the search may change.
            max_input_noise: Raise a layer if rounding its input adds more than this share of noise.
            max_share: The most that the layers so raised may hold of the multiply-adds.
            max_loss: Raise layers until the loss at the outputs, a ratio of powers, is under this.
            max_bytes: Choose each layer's width for the least loss within this size.
            max_float_share: The most that may return to float32, as a share of the weights.
            weigh: Also take the precision that costs next to nothing.
        """
        self.budget = Budget(
            max_loss=max_loss,
            max_bytes=max_bytes,
            scope=frozenset(layer.name for layer in layers),
            max_input_noise=max_input_noise,
            max_share=max_share,
            max_float_share=max_float_share,
            weigh=weigh,
        )
        if self.budget.needs_samples:
            self.require_samples("mixed_precision")

    def probe(self) -> Probe:
        """For a FINISH step: the shapes of the tensors in two runs, which are made only once.

        A step that changes a tensor's shape must say so with `Probe.record`.
        """
        if self._probe is None:
            self._probe = Probe(self.model, self.samples, self.runtime)
        return self._probe

    def offer(self, sentence: str, step: Callable[[Context], object]) -> None:
        """For a FINISH step: have the report suggest a rewrite that needs the user's word.

        Args:
            sentence: When it is right, and how to ask for it, without a full stop.
            step: Applies it to a context. Verification times the result, and gives the gain.
        """
        self.offers[sentence] = step

    def work(self) -> Work:
        """The target's model of how long the graph takes under a plan. It reads no clock."""
        sample = self.samples[0] if self.samples else None
        return Work(self.model, self.target, sample, self.runtime, self._sizes)

    def assign(
        self, name: str, plan: NodePlan, config: BaseConfig, claim: Claim = Claim.ORDINARY
    ) -> None:
        """Plan a node, unless another config has claimed it as strongly.

        Args:
            name: The node's name.
            plan: How it is to be quantized.
            config: The config that asks for this.
            claim: How strongly it asks.
        """
        if name not in self._claims or claim > self._claims[name][0]:
            self._claims[name] = claim, config.name
            self.plan.nodes[name] = plan

    def owner(self, name: str) -> str | None:
        """The name of the algorithm whose plan for the node `name` won, if there is one."""
        return self._claims[name][1] if name in self._claims else None

    def set_constant(self, node: ir.Node, index: int, array: Array) -> None:
        """Have input `index` of `node`, a float constant, hold `array`, for this reader only."""
        set_input_constant(self.model, node, index, array)

    def set_weight(self, layer: Layer, weight: QuantizedWeight) -> None:
        """Give `layer` the integers and scales of `weight`. For a huge model they wait on disk."""
        self.plan.set_weight(layer, weight, partial(stash, self.model))
        if self._rounding.on_set is not None:
            self._rounding.on_set(layer, weight)

    def statistics(self, needs: Iterable[Need], at_most: int | None = None) -> dict[Need, Any]:
        """Summaries of float tensors. The model runs only for those not yet collected.

        Args:
            needs: The tensors, each with the kind of summary. They are the result's keys.
            at_most: A limit on the batches, for summaries that need not be exact.
        """
        if at_most is not None and self.samples is None:
            return self.calibrator.as_saved_on_fewer().get(needs)
        if at_most is not None and self.samples is not None and len(self.samples) > at_most:
            return self.calibrator.on_fewer(self.few_samples("statistics", at_most)).get(needs)
        return self.calibrator.get(needs)

    def require_samples(self, algorithm: str) -> Samples:
        """The samples. Without any, a DataError says that `algorithm` needs them."""
        if self.samples is None:
            raise DataError(f"{algorithm} needs calibration samples: pass data= (--data).")
        return self.samples

    def few_samples(self, algorithm: str, count: int) -> Samples:
        """At most `count` of the batches that `algorithm` needs, evenly spaced."""
        samples = self.require_samples(algorithm)
        count = min(count, len(samples))
        return samples.subset([index * len(samples) // count for index in range(count)])

    def settle(self, changes: Mapping[str, NodePlan] | None = None) -> None:
        """Fix which activations are integers, and their scales. The ROUND stage ends with this.

        A later step may settle again with `changes`, which replace those of earlier calls.
        """
        if self._unsettled is None:
            self._unsettled = copy.copy(self.plan)
        first = self._unsettled
        plan = self.plan
        plan.nodes = {**first.nodes, **(changes or {})}
        plan.activations = dict(first.activations)
        stale = "Bias corrections were dropped: layers changed their precision afterwards."
        if changes and first.bias_shifts and stale not in self.warnings:
            self.warnings.append(stale)
        plan.bias_shifts = {} if changes else first.bias_shifts
        place_activations(self.model, plan, self.calibrator)
        keep_tied(self.model, plan)

    def blocks(
        self, algorithm: str, layers: Iterable[Layer], *, at_most: int | None = None
    ) -> Walk:
        """The layers in blocks, each with its float inputs for one sample after another.

        Args:
            algorithm: The name to show in progress and errors.
            layers: The layers whose inputs are wanted.
            at_most: A limit on the batches.
        """
        samples = None if at_most is None else self.few_samples(algorithm, at_most)
        sweep = self.sweep(algorithm, samples=samples)
        return walk(by_memory(list(layers), second_order=False), [sweep], algorithm)

    def sampled_inputs(
        self, algorithm: str, layers: Iterable[Layer], batches: int | None = None
    ) -> Iterator[tuple[Layer, SampledInput]]:
        """Yield each layer with a few rows of its float input, which are enough for an estimate.

        The model runs only if the latest pass lacks some of them, or a rewrite has changed them.

        Args:
            algorithm: The name to show in progress and errors.
            layers: Convs and matrix products.
            batches: How many batches the rows are from, if not the usual few.
        """
        layers = list(layers)
        batches = batches or FEW_SAMPLES
        samples = self.few_samples(algorithm, batches).fingerprint()

        def origin(layer: Layer) -> tuple[str, str]:
            return samples, self.calibrator.rewrites_of(name_of(layer.input))

        if not all(self._inputs.has(layer, origin(layer)) for layer in layers):
            origins = {layer: origin(layer) for layer in self._worth_sampling(layers)}
            self._inputs.fill(self.blocks(algorithm, origins, at_most=batches), origins)
        return self._inputs.read({layer: origin(layer) for layer in layers})

    def _worth_sampling(self, layers: list[Layer]) -> list[Layer]:
        """`layers`, and once no rewrite will follow, the others that a later step may ask for."""
        if self._plan_all:
            return layers
        asked = {layer.name for layer in layers}
        products = (x for x in self.layers() if x.kind in (LayerKind.CONV, LayerKind.LINEAR))
        return [x for x in products if x.name in asked or self.plan.weight_spec(x)]

    def sweep(
        self, algorithm: str, *, quantized: bool = False, samples: Samples | None = None
    ) -> Sweep:
        """Begin a block-by-block pass over the samples.

        Args:
            algorithm: The name to show if there are no samples.
            quantized: Run each block as the plan says at the time that the block is reached.
            samples: Other samples than the context's.
        """

        def quantize_piece(piece: ir.Model) -> None:
            keep_tied(self.model, plan := replace(self.plan, nodes=dict(self.plan.nodes)))
            apply_plan(piece, plan)

        chosen = samples or self.require_samples(algorithm)
        if quantized:
            # Settling also drops the optional nodes that no static layer is left to feed.
            has_static = any(form.mode is Mode.STATIC for form in self.plan.nodes.values())
            if self._unsettled is None and has_static:
                self.settle()
            return Sweep(self.model, chosen, self.settings.runtime.options, quantize_piece)
        return Sweep(self.model, chosen, self.runtime, None, None if samples else self.calibrator)
