"""Run a recipe on the nodes that a script selects, by their literal names and types."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.compat._options import checked
from nc_onnx.config import as_config
from nc_onnx.config.selectors import OP_TYPE_PREFIX
from nc_onnx.errors import NcOnnxWarning, NothingToQuantizeError, suggest
from nc_onnx.fitting.settings import Arguments
from nc_onnx.graph.loading import ModelSource, load_model
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.normalize import inline_functions, name_everything
from nc_onnx.graph.saving import save_model
from nc_onnx.graph.values import name_of
from nc_onnx.progress import reporting
from nc_onnx.run.folder import PathLike
from nc_onnx.run.quantizing import run_quantization
from nc_onnx.run.result import QuantizationResult


def listed(given: Any, argument: str) -> list[str]:
    """Scripts pass sets as well as lists."""
    items = sorted(given) if isinstance(given, set | frozenset) else given
    return checked(items, list[str] | None, argument) or []


def literal(names: Iterable[str]) -> list[str] | None:
    """Selectors for exactly these nodes. Ours takes a name that exists as it is."""
    return [f"({re.escape(n)})" if n.startswith(OP_TYPE_PREFIX) else n for n in names] or None


class Selection:
    """A model with every node named, and what the script is to be warned of."""

    def __init__(self, model: ModelSource | ONNXModel) -> None:
        # The wrapper's graph is a private copy of anything but a graph.
        self.model = ONNXModel(load_model(model) if isinstance(model, ir.Model) else model)
        self.notices: list[str] = []
        inline_functions(graph := self.model.ir_model)
        name_everything(graph)
        self.nodes = {name_of(node): node for node in graph.graph.all_nodes()}

    def named(self, given: Any, argument: str) -> list[str]:
        """The nodes that a list names. onnxruntime passes over the others, so they only warn."""
        # Its dynamic quantizer renames each Gemm before it looks at the list.
        known = {f"{n}_MatMul": n for n, node in self.nodes.items() if node.op_type == "Gemm"}
        known |= {name: name for name in self.nodes}
        names = listed(given, argument)
        if unknown := [name for name in names if name not in known]:
            self.notices.append(
                f"{argument} has {len(unknown)} name(s) that no node has, such as {unknown[0]!r}. "
                f"{suggest(unknown[0], self.nodes)}"
            )
        return [known[name] for name in names if name in known]

    def fields(
        self, op_types: list[str], wanted: Any, excluded: Any, *, subgraphs: bool
    ) -> dict[str, Any]:
        """The fields of a LayerConfig."""
        present = {node.op_type for node in self.nodes.values()}
        types = [name for name in op_types if name in present or onnx.defs.has(name)]
        chosen = self.named(wanted, "nodes_to_quantize")
        if (op_types and not types) or (wanted and not chosen):
            argument = "op_types_to_quantize" if op_types and not types else "nodes_to_quantize"
            raise NothingToQuantizeError(f"{argument} selects no node of the model. Widen it.")
        left_out = self.named(excluded, "nodes_to_exclude")
        main = self.model.ir_model.graph
        if not subgraphs:
            left_out += [name for name, node in self.nodes.items() if node.graph is not main]
        return {
            "op_types_to_quantize": types or None,
            "nodes_to_quantize": literal(chosen),
            "nodes_to_exclude": literal(left_out),
        }

    def quantize(
        self, recipe: Mapping[str, Any], arguments: Arguments, output: PathLike | None, **known: Any
    ) -> QuantizationResult | None:
        """None if there is nothing to quantize. onnxruntime then writes the model as it is."""
        # A script counts on ranges that cover every one of its samples.
        arguments = replace(arguments, holds_out=False)
        try:
            with reporting():
                result = run_quantization(self.model, output, as_config(recipe), arguments, **known)
        except NothingToQuantizeError as error:
            self.notices.append(f"The model stays float. {error}")
            if output is not None:
                graph, source = read_any(self.model)
                save_model(graph, output, source, external_data=arguments.external_data)
            return None
        if result.report.verdict == "inaccurate":
            self.notices += result.report.warnings
        return result

    def warn(self) -> None:
        """As from the script's own line."""
        for message in self.notices:
            warnings.warn(message, NcOnnxWarning, stacklevel=3)
