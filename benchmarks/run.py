"""Quantize the reference models with nc_onnx and its peers, and print the figures side by side."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import edge
import scoring

HERE = Path(__file__).parent
METHODS = ["nc-minmax", "nc-percentile", "nc-entropy", "nc-mse"]
CNN_PEERS = ["nncf", "aimet", "quark-cnn"]
TRANSFORMER_PEERS = ["ort-dynamic", "nncf-transformer", "aimet", "quark-transformer"]
RECIPES = {
    "resnet18": ["nc-default", "nc-minmax", "ort-minmax", *CNN_PEERS],
    "resnet50": ["float-pass", "nc-default", *METHODS, "ort-minmax", "ort-percentile", *CNN_PEERS],
    **{name: ["nc-default", *TRANSFORMER_PEERS] for name in ("vit", "minilm", "distilbert")},
    "smollm2": ["float-pass", "nc-default", "nc-rtn4", "nc-gptq4", "ort-dynamic", "ort-int4"],
    **{name: ["nc-default", "ort-minmax", *CNN_PEERS] for name in edge.MODELS},
}
SCALING = {"samples": (100, 1000), "nodes": (2000, 20000)}
SPEECH, GENAI = ("whisper", "t5"), "genai"  # folders, which speech.py and genai.py measure
MODELS = [*RECIPES, *SCALING, *SPEECH, GENAI]
NEED_TORCH = ("aimet", "quark")  # `make benchmark` gives each an environment of its own


def python_for(recipe: str) -> Path:
    tool = recipe.partition("-")[0]
    if tool in NEED_TORCH:
        return HERE.absolute().parent / "build" / f"{tool}-venv" / "bin" / "python"
    return Path(sys.executable)


def in_fresh_process(
    script: str, *arguments: object, python: Path = Path(sys.executable)
) -> dict[str, Any] | None:
    if not python.exists():
        print(f"{python} is missing; `make benchmark` installs it", file=sys.stderr)
        return None
    command = [str(python), str(HERE / script), *map(str, arguments)]
    # Quark looks for its environment's ninja on the PATH.
    variables = os.environ | {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
    os.sync()  # or this tool would wait for the disk to take the previous one's output
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=variables)
    if done.returncode:
        print(f"{command[2:]} failed: {done.stderr[-500:]}", file=sys.stderr)
        return None
    costs: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return costs


def cost_cells(cost: dict[str, Any] | None) -> list[str]:
    return [f"{cost['seconds']:.1f}", str(cost["peak_mb"])] if cost else ["failed", ""]


def print_header(*columns: str) -> None:
    titles = ["Model", "Recipe", *columns, "Seconds", "Peak MB"]
    print(f"\n| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")


def benchmark(args: argparse.Namespace, name: str) -> None:
    reference, folder = args.zoo / f"{name}.onnx", args.zoo / "quantized"
    folder.mkdir(exist_ok=True)
    costs, paths = {}, {}
    for recipe in RECIPES[name]:
        path = folder / f"{name}.{recipe}.onnx"
        if not args.recipes or recipe in args.recipes:
            path.unlink(missing_ok=True)
            job = (args.data, args.zoo, name, recipe, path)
            costs[recipe] = in_fresh_process("tools.py", *job, python=python_for(recipe))
            if costs[recipe] and recipe != "float-pass":
                paths[recipe] = path
    feed = next(scoring.batches(args.data, name, "eval"))[0]
    feeds = [feed, {key: value[:, :1] for key, value in feed.items()}][: 1 + (name == "smollm2")]
    timings = [scoring.speedups(reference, list(paths.values()), each) for each in feeds]
    speeds = dict(zip(paths, zip(*timings, strict=True), strict=True))
    for recipe, cost in costs.items():
        cells = ["", "", ""]
        if recipe in paths:
            scored = not args.score or recipe in args.score
            cells = [
                f"{scoring.error(args.data, args.zoo, name, paths[recipe]):.4g}" if scored else "",
                f"{scoring.size(reference) / scoring.size(paths[recipe]):.2f}",
                " / ".join(f"{speed:.2f}" for speed in speeds[recipe]),
            ]
        cells += cost_cells(cost)
        print(f"| {name} | {recipe} | {' | '.join(cells)} |", flush=True)


def command_line(description: str | None) -> argparse.Namespace:
    """`make benchmark` passes the same options to each script, which takes its own models."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with imagenet, sst2 and wikitext2")
    parser.add_argument("zoo", type=Path, help="the folder that export.py wrote the models to")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="default: all")
    parser.add_argument("--recipes", nargs="+", help="default: all")
    parser.add_argument("--score", nargs="+", help="measure the error of these recipes only")
    args = parser.parse_args()
    for part in ("imagenet", "sst2", "wikitext2"):
        if not (args.data / part).is_dir():
            parser.error(f"{args.data / part} is missing; docs/benchmarks.md describes the layout")
    return args


def main() -> None:
    args = command_line(__doc__)
    names = [name for name in args.models if name in RECIPES or name in SCALING]
    if names:
        print_header("Error", "Shrink", "Speed")
    for name in names:
        for size in SCALING.get(name, ()):
            if cost := in_fresh_process("scaling.py", name, size):
                print(
                    f"| {size} {name} | | | | | {cost['seconds']:.1f} | {cost['peak_mb']} |",
                    flush=True,
                )
        if name in RECIPES:
            benchmark(args, name)


if __name__ == "__main__":
    main()
