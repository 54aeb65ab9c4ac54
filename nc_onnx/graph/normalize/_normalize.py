"""Normalise a float model, by running the passes of this package in order."""

from __future__ import annotations

import onnx_ir as ir

from nc_onnx.graph.default_inputs import shield_defaults, unlist_weights
from nc_onnx.graph.edits import Rewriter
from nc_onnx.graph.gates import respell_gates
from nc_onnx.graph.normalize._affine import fold_affine_followers, fold_gemm_factors
from nc_onnx.graph.normalize._cleanup import remove_dead_code, remove_pass_throughs
from nc_onnx.graph.normalize._constant_folding import fold_parameter_chains
from nc_onnx.graph.normalize._contrib import split_fused_products
from nc_onnx.graph.normalize._einsum import lower_einsums
from nc_onnx.graph.normalize._fences import fence_kernels
from nc_onnx.graph.normalize._functions import inline_functions
from nc_onnx.graph.normalize._initializers import hoist_large_initializers, lift_constants
from nc_onnx.graph.normalize._invariants import uncarry_invariants
from nc_onnx.graph.normalize._linear_models import expose_coefficients
from nc_onnx.graph.normalize._names import name_everything
from nc_onnx.graph.normalize._opset import convert_opset
from nc_onnx.graph.normalize._precision import cast_around_weighted_nodes, widen_halves
from nc_onnx.graph.normalize._shapes import infer_shapes
from nc_onnx.graph.padding import fold_zero_pads
from nc_onnx.graph.traversal import all_nodes, sort_nodes
from nc_onnx.graph.values import name_of

_PER_CHANNEL_OPSET = 13
# onnxruntime runs these at older opsets too, but the ONNX checker refuses them there.
_FIRST_VALID_OPSET = {"LayerNormalization": 17, "GroupNormalization": 21}


def normalize(model: ir.Model, *, fold_batch_norm: bool = True) -> dict[str, str]:
    """Rewrite a float model so that its weights are plain float32 initializers.

    The model computes the same function afterwards, at opset 13 or newer.

    Args:
        model: The model, which is changed in place.
        fold_batch_norm: Whether to fold each BatchNormalization into the layer before it.

    Returns:
        Each node's operator type by its name, including the nodes that were folded away.
    """
    unlist_weights(model)
    inline_functions(model)
    sort_nodes(model)
    name_everything(model)
    present = {name_of(node): node.op_type for node in all_nodes(model)}
    rewriter = Rewriter(model)

    lift_constants(rewriter)
    remove_dead_code(model)
    remove_pass_throughs(model)
    shield_defaults(rewriter)
    standard = {node.op_type for node in all_nodes(model) if node.domain == ""}
    needed = [opset for op_type, opset in _FIRST_VALID_OPSET.items() if op_type in standard]
    convert_opset(model, max(needed, default=_PER_CHANNEL_OPSET), rewriter)
    if uncarry_invariants(rewriter):
        remove_dead_code(model)
        remove_pass_throughs(model)
    widen_halves(rewriter)
    fold_parameter_chains(rewriter)
    expose_coefficients(rewriter)
    if split_fused_products(rewriter) | lower_einsums(rewriter):
        fold_parameter_chains(rewriter)
    cast_around_weighted_nodes(rewriter)
    fold_gemm_factors(rewriter)
    fold_affine_followers(rewriter, fold_batch_norm=fold_batch_norm)
    remove_dead_code(model)
    hoist_large_initializers(model)
    infer_shapes(model)
    fold_zero_pads(model)
    respell_gates(rewriter)
    fence_kernels(rewriter)
    return present
