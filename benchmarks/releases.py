"""Hold what we say of old onnxruntime releases against the releases themselves.

`make benchmark-targets` runs results on each release. `python benchmarks/releases.py FOLDER`
rewrites nc_onnx/ops/releases.json. FOLDER keeps one install of each release.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import onnx

RELEASES = [f"1.{minor}" for minor in range(17, 33)]
TABLE = Path(__file__).parent.parent / "nc_onnx" / "ops" / "releases.json"

# What a release has kernels and schemas for, and the newest formats that it loads.
DESCRIBE = """
import json, sys, onnxruntime as ort
from onnxruntime.capi import _pybind_state as state
def loads(path):
    try:
        return bool(ort.InferenceSession(path))
    except Exception:
        return False
kernels = [k for k in state.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
print(json.dumps({
    "kernels": [[k.domain, k.op_name, k.version_range[0]] for k in kernels],
    "schemas": [[s.domain, s.name, s.since_version] for s in state.get_all_operator_schema()],
    "parts": [
        [f"{s.domain}.{s.name}", part]
        for s in state.get_all_operator_schema()
        for part in [*s.attributes, *(f"input {i}" for i in range(len(s.inputs)))]
        if s.domain == "com.microsoft"
    ],
    "loads": [path for path in sys.argv[1:] if loads(path)],
}))
"""
# The SQNR of each model against the float output, or None if it does not run.
RUN = """
import json, sys, numpy as np, onnxruntime as ort
def decibels(path):
    feed = dict(np.load(path + ".npz"))
    want = feed.pop("wanted")
    try:
        got = ort.InferenceSession(path).run(None, feed)[0]
    except Exception:
        return None
    return float(10 * np.log10((want**2).sum() / (((want - got) ** 2).sum() + 1e-30)))
print(json.dumps([decibels(path) for path in sys.argv[1:]]))
"""


def ask(folder: Path, release: str, script: str, paths: list[Path]) -> Any:
    """What `script` prints when it runs on that release."""
    needs = {release: f"onnxruntime=={release}.0", "numpy": "numpy<2"}
    for name, requirement in needs.items():
        if not (folder / name).exists():
            if name == "1.24":  # which has no patch release 0
                requirement = "onnxruntime==1.24.1"
            install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
            subprocess.run([sys.executable, "-m", *install, folder / name, requirement], check=True)
    places = os.pathsep.join(str(folder / name) for name in needs)
    environment = {**os.environ, "PYTHONPATH": places, "ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", script, *paths]
    return json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)


def format_probes(folder: Path) -> dict[Path, str]:
    """A model of one Abs for each IR version and opset."""
    wanted = [(f"IR {n}", n, "", 13) for n in range(9, onnx.IR_VERSION + 1)]
    wanted += [(f"opset {n}", 8, "", n) for n in range(20, onnx.defs.onnx_opset_version() + 1)]
    wanted += [(f"ai.onnx.ml opset {n}", 8, "ai.onnx.ml", n) for n in (4, 5)]
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Abs", ["x"], ["y"])], "g", [x], [y])
    probes = {}
    for feature, version, domain, opset in wanted:
        imports = [onnx.helper.make_opsetid(*item) for item in {"": 13, domain: opset}.items()]
        probes[path := folder / f"{feature}.onnx"] = feature
        onnx.save(onnx.helper.make_model(graph, ir_version=version, opset_imports=imports), path)
    return probes


def write_table(folder: Path) -> None:
    """For each feature that the oldest release lacks, the release from which all have it."""
    probes = format_probes(folder)
    features = []
    functions = {
        (schema.domain, schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.has_function or schema.has_context_dependent_function
    }
    for release in RELEASES:
        found = ask(folder, release, DESCRIBE, list(probes))
        kernels, schemas = ({*map(tuple, found[key])} for key in ("kernels", "schemas"))
        operators = (kernels | functions) & schemas
        features.append(
            {f"{domain}.{name}" if domain else f"{name}-{n}" for domain, name, n in operators}
            | {probes[Path(path)] for path in found["loads"]}
        )
        parts = [(operator, part) for operator, part in found["parts"] if operator in features[-1]]
        features[-1].update(f"{part} of {operator}" for operator, part in parts)
    table = {RELEASES[0]: ""}
    known = set.intersection(*features)
    for index, release in enumerate(RELEASES[1:], 1):
        lasting = set.intersection(*features[index:])
        added = lasting - known
        # A new operator stands for all its attributes and inputs.
        named = [name for name in added if name.partition(" of ")[2] not in added]
        table[release] = " | ".join(sorted(named))
        known = lasting
    TABLE.write_text(json.dumps(table, indent=1) + "\n")


def try_results(folder: Path) -> dict[str, Any]:
    """Return the release that each form of result runs from, and the one that its report names."""
    import numpy as np
    import onnxruntime as ort

    import nc_onnx
    from tests.targets.forms import FORMS

    folder.mkdir(parents=True, exist_ok=True)
    jobs = {name: (form, None) for name, form in FORMS.items()}
    for oldest in ("1.17", "1.24"):
        jobs.update({f"{name}, for {oldest}": (form, oldest) for name, form in FORMS.items()})
    named = {}
    paths = []
    for name, ((build, config, target), oldest) in jobs.items():
        model, samples = build()
        path = folder / f"result-{len(paths)}.onnx"
        options = {"data": samples, "target": target, "min_runtime": oldest, "verify": False}
        try:
            result = nc_onnx.quantize(model, path, config, **options)
        except nc_onnx.ConfigError:
            if oldest is None:
                raise
            continue  # That release cannot run this form, and the user is told so.
        wanted = ort.InferenceSession(model.SerializeToString()).run(None, samples[0])[0]
        np.savez(f"{path}.npz", wanted=wanted, **samples[0])
        named[name] = result.report.min_runtime
        paths.append(path)
    runs = [ask(folder, release, RUN, paths) for release in RELEASES]
    results = {}
    for (name, said), figures in zip(named.items(), zip(*runs, strict=True), strict=True):
        first = max((n + 1 for n, figure in enumerate(figures) if figure is None), default=0)
        lost = figures[-1] - min(figures[first:])
        results[name] = {"named": said, "runs_from": RELEASES[first], "most_db_lost": lost}
    return {"oldest": RELEASES[0], "newest": RELEASES[-1], "results": results}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    installs = parser.parse_args().folder.resolve()
    installs.mkdir(parents=True, exist_ok=True)
    write_table(installs)
