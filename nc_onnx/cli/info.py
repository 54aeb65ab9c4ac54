"""The command `nc-onnx info`."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from nc_onnx.cli import options
from nc_onnx.cli.output import show
from nc_onnx.errors import ModelError, naming


def register(commands: options.Commands) -> None:
    summary = "Describe a model's inputs, size and layers."
    parser = options.add_command(commands, "info", summary, "MODEL", "model.onnx")
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, a folder or hf://ORG/NAME")
    parser.set_defaults(run=run)


def _signature(value: Any) -> dict[str, Any]:
    dims = (
        None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
    )
    return {"name": value.name, "type": str(value.type).lower(), "shape": dims}


def _describe(path: str) -> dict[str, Any]:
    from nc_onnx.graph.loading import read_model
    from nc_onnx.graph.normalize import normalize
    from nc_onnx.ops.layers import find_layers
    from nc_onnx.ops.roles import integer_weight_count

    model, source = read_model(path, check_weights=False)
    operators = Counter(node.op_type for node in model.graph.all_nodes())
    facts = {
        "name": model.graph.name,
        "bytes": source.size,
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": [_signature(v) for v in model.graph.inputs if not v.is_initializer()],
        "outputs": [_signature(v) for v in model.graph.outputs],
        "nodes": operators.total(),
        "operators": dict(operators.most_common()),
    }
    normalize(model)
    layers = find_layers(model)
    return {
        **facts,
        "float_weights": sum({layer.source: layer.size for layer in layers}.values()),
        "quantized": integer_weight_count(model) > 0,
        "layers": [
            {"name": layer.name, "op_type": layer.node.op_type, "shape": layer.shape}
            for layer in layers
        ],
    }


def run(args: argparse.Namespace) -> int:
    from nc_onnx.run.folder import is_folder, read_folder

    if not is_folder(args.model):
        facts = _describe(args.model)
        show(args, facts, *_lines(facts))
        return 0
    folder = read_folder(args.model)
    parts = {}
    lines = []
    for name in folder.models:
        with naming(name, ModelError):
            parts[name] = _describe(str(folder.path / name))
        lines += [name, *(f"  {line}" for line in _lines(parts[name])), ""]
    others = [name for name in folder.files if name not in parts]
    document = {
        "bytes": sum(p["bytes"] for p in parts.values()),
        "parts": parts,
        "other_files": others,
    }
    show(args, document, *lines, f"Other files: {', '.join(others) or 'none'}")
    return 0


def _lines(facts: dict[str, Any]) -> list[str]:
    from nc_onnx.report.text import format_bytes

    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    operators = ", ".join(f"{count} {name}" for name, count in facts["operators"].items())
    weights = f"{facts['float_weights']:,} in float, in {len(facts['layers'])} layers"
    rows = [
        ("Size", format_bytes(facts["bytes"])),
        ("Opsets", opsets),
        *(("Input", "{name} {type} {shape}".format(**value)) for value in facts["inputs"]),
        *(("Output", "{name} {type} {shape}".format(**value)) for value in facts["outputs"]),
        ("Nodes", f"{facts['nodes']}: {operators}"),
        ("Weights", weights + ("; the others are quantized" if facts["quantized"] else "")),
    ]
    return [f"{label:<8} {text}" for label, text in rows]
