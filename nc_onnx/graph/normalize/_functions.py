"""Replace calls of model-local functions with their bodies."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from nc_onnx.errors import ModelError


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        # ONNX lets the versions differ only where the operators are the same in both.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        _give_outputs_their_own_values(function)
    for scope in (model.graph, *(function.graph for function in model.functions.values())):
        for node in scope.all_nodes():
            called = model.functions.get(node.op_identifier())
            if called is not None and len(node.outputs) < len(called.outputs):
                node.resize_outputs(len(called.outputs))
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.InvariantError, ir.passes.PassError) as error:
        raise ModelError(
            f"The model's local functions cannot be inlined: {error.__cause__ or error}. "
            "Export the model without functions."
        ) from error
    model.functions.clear()


def _give_outputs_their_own_values(function: ir.Function) -> None:
    """The inliner renames each result, which must not hit an argument or another result."""
    seen = set(function.inputs)
    for index, output in enumerate(function.outputs):
        if output in seen:
            identity = ir.node("Identity", [output])
            function.append(identity)
            function.outputs[index] = identity.outputs[0]
        seen.add(output)
