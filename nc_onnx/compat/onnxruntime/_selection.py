"""Run a recipe on the nodes that a script selects, by their literal names and types."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from nc_onnx.compat._options import checked
from nc_onnx.compat.onnxruntime.registry import IntegerOpsRegistry, QDQRegistry, QLinearOpsRegistry
from nc_onnx.config import LayerConfig, as_config
from nc_onnx.config.selectors import OP_TYPE_PREFIX
from nc_onnx.errors import NcOnnxWarning, NothingToQuantizeError, suggest
from nc_onnx.files import guarded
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
    """Return a script's names as a list. They may come as a set, or as the keys of a dict."""
    items = sorted(given) if isinstance(given, Set) else given
    return checked(items, list[str] | None, argument) or []


def stated_types(given: Any, argument: str) -> list[str]:
    """Return the operator types that a script singles out. A whole registry is just the default."""
    types = listed(given, argument)
    defaults = IntegerOpsRegistry, QDQRegistry, QLinearOpsRegistry, QDQRegistry | QLinearOpsRegistry
    return [] if any(set(types) == default.keys() for default in defaults) else types


def literal(names: Iterable[str]) -> list[str] | None:
    """Selectors for exactly these nodes. Ours takes a name that exists as it is."""
    return [f"({re.escape(n)})" if n.startswith(OP_TYPE_PREFIX) else n for n in names] or None


class Selection:
    """A model with every node named, and what the script is to be warned of."""

    def __init__(self, model: ModelSource | ONNXModel) -> None:
        if isinstance(model, ONNXModel):
            self.model = ONNXModel(model._snapshot())
            self.model._source = model._source
        else:  # The wrapper's graph is a private copy of anything but a graph.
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
        """Return the fields of a LayerConfig that select what these arguments of a script do."""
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

    def within(self, scope: Mapping[str, Any]) -> list[ir.Node]:
        """Return the nodes that `scope`, a result of `fields`, selects."""
        types = {name: node.op_type for name, node in self.nodes.items()}
        chosen = LayerConfig(**scope).resolve(types)
        return [self.nodes[name] for name, config in chosen.items() if config != "fp32"]

    def quantize(
        self,
        recipe: Mapping[str, Any],
        arguments: Arguments,
        output: PathLike | None,
        check: Callable[[ir.Model], None] | None = None,
        **known: Any,
    ) -> QuantizationResult | None:
        """Run a recipe. A model with nothing to quantize is written as it is, and gives None.

        Args:
            recipe: The fields of each algorithm.
            arguments: The run's arguments.
            output: The path to write, or None.
            check: It may refuse the quantized model, before that is written.
            known: The data or the statistics, as `run_quantization` takes them.
        """
        # A script counts on ranges that cover every one of its samples.
        arguments = replace(arguments, holds_out=False)
        config = as_config(recipe)
        try:
            with reporting(), guarded(model=output if check else None):
                if check is None:
                    result = run_quantization(self.model, output, config, arguments, **known)
                else:
                    unsaved = replace(arguments, external_data=None)
                    result = run_quantization(self.model, None, config, unsaved, **known)
                    check(result.one_model().model)
                    if output is not None:
                        result.save(output, external_data=arguments.external_data)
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
        """Issue the notices as warnings, as from the script's own line."""
        for message in self.notices:
            warnings.warn(message, NcOnnxWarning, stacklevel=3)
