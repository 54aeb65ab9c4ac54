"""Everything that a staged algorithm works with. The built-in algorithms use nothing else."""

from nc_onnx.calibration.cache import need_for
from nc_onnx.calibration.calibrator import Calibrator
from nc_onnx.calibration.rows import input_rows
from nc_onnx.calibration.statistics import Need
from nc_onnx.calibration.sweep import Sweep
from nc_onnx.choosing.pricing import faster_in_float, faster_on_integers
from nc_onnx.config import IntegerConfig, LayerConfig, WeightOnlyConfig
from nc_onnx.errors import suggest
from nc_onnx.fitting.context import Claim, Context
from nc_onnx.fitting.meter import OutputMeter
from nc_onnx.fitting.moments import fittable, layer_moments
from nc_onnx.fitting.planning import plan_nodes, plan_weight_only
from nc_onnx.fitting.probing import Probe, product
from nc_onnx.fitting.rules import Match, RewriteRule, apply_rules
from nc_onnx.fitting.settings import Settings
from nc_onnx.fitting.stages import Stage
from nc_onnx.fitting.sums import is_alone, require_effect, require_followed
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.normalize import infer_shapes
from nc_onnx.graph.pieces import extract, upstream
from nc_onnx.graph.provenance import originals_of
from nc_onnx.graph.spill import changed_by_rows
from nc_onnx.graph.values import (
    MASK_LEVEL,
    array_of,
    attribute,
    clamp_bounds,
    input_at,
    is_op,
    is_random,
    name_of,
    reads,
    sole_consumer,
    subgraphs_of,
)
from nc_onnx.interface.next_token import NextToken, next_token_of
from nc_onnx.interface.vocabulary import is_language_model
from nc_onnx.measure.rules import Output, OutputRule, Pair, register_output_rule
from nc_onnx.numerics.grid import Array, Grid, TensorScale
from nc_onnx.numerics.observers import ActivationSpec
from nc_onnx.numerics.row_scales import RowScales
from nc_onnx.numerics.scale_search import search_scales
from nc_onnx.numerics.summaries import ChannelSummary, Histogram, Range
from nc_onnx.numerics.weights import QuantizedWeight, WeightSpec, fit_scales, round_weight
from nc_onnx.ops.cost_tables import costs_of
from nc_onnx.ops.layers import Layer, LayerKind, layers_of
from nc_onnx.ops.loose import mark_loose_weights
from nc_onnx.ops.quantized import original_node_name
from nc_onnx.ops.releases import first_release
from nc_onnx.ops.roles import (
    before_last_layer,
    mask_arithmetic,
    mixed_scale_heads,
    shape_arithmetic,
)
from nc_onnx.ops.table import Operator, Role, is_listed, operator_of, register_operator
from nc_onnx.ops.targets import Target, register_target
from nc_onnx.precision import constants
from nc_onnx.precision.costs import Work
from nc_onnx.progress import track
from nc_onnx.quantizer.forms import integer_weight, stored_only
from nc_onnx.quantizer.opsets import can_raise_opset, has_standard_quantizer, raise_opset
from nc_onnx.quantizer.placement import activation_specs
from nc_onnx.quantizer.plan import Mode, NodePlan, Plan
from nc_onnx.quantizer.prepare import add_to_bias
from nc_onnx.quantizer.trained import lacks_input_pair
from nc_onnx.run.staged import register_stage
from nc_onnx.runtime.emulation import Runtime
from nc_onnx.runtime.kernels import Kernel
from nc_onnx.runtime.session import Session

__all__ = [
    "MASK_LEVEL",
    "ActivationSpec",
    "Array",
    "Calibrator",
    "ChannelSummary",
    "Claim",
    "Context",
    "GraphEditor",
    "Grid",
    "Histogram",
    "IntegerConfig",
    "Kernel",
    "Layer",
    "LayerConfig",
    "LayerKind",
    "Match",
    "Mode",
    "Need",
    "NextToken",
    "NodePlan",
    "Operator",
    "Output",
    "OutputMeter",
    "OutputRule",
    "Pair",
    "Plan",
    "Probe",
    "QuantizedWeight",
    "Range",
    "RewriteRule",
    "Role",
    "RowScales",
    "Runtime",
    "Session",
    "Settings",
    "Stage",
    "Sweep",
    "Target",
    "TensorScale",
    "WeightOnlyConfig",
    "WeightSpec",
    "Work",
    "activation_specs",
    "add_to_bias",
    "apply_rules",
    "array_of",
    "attribute",
    "before_last_layer",
    "can_raise_opset",
    "changed_by_rows",
    "clamp_bounds",
    "constants",
    "costs_of",
    "extract",
    "faster_in_float",
    "faster_on_integers",
    "first_release",
    "fit_scales",
    "fittable",
    "has_standard_quantizer",
    "infer_shapes",
    "input_at",
    "input_rows",
    "integer_weight",
    "is_alone",
    "is_language_model",
    "is_listed",
    "is_op",
    "is_random",
    "lacks_input_pair",
    "layer_moments",
    "layers_of",
    "mark_loose_weights",
    "mask_arithmetic",
    "mixed_scale_heads",
    "name_of",
    "need_for",
    "next_token_of",
    "operator_of",
    "original_node_name",
    "originals_of",
    "plan_nodes",
    "plan_weight_only",
    "product",
    "raise_opset",
    "reads",
    "register_operator",
    "register_output_rule",
    "register_stage",
    "register_target",
    "require_effect",
    "require_followed",
    "round_weight",
    "search_scales",
    "shape_arithmetic",
    "sole_consumer",
    "stored_only",
    "subgraphs_of",
    "suggest",
    "track",
    "upstream",
]
