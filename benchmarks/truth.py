"""Hold the verdict of `compare` against each task's own figure, on good and bad models."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scoring
import tools
import wide
from run import HERE, RECIPES, in_fresh_process
from scoring import Feed

import nc_onnx

SAMPLES = 64
TOKENS = 64
#: The agreement from which a model of RECIPES is clearly good, and up to which it is clearly bad.
GOOD = 0.98
BAD = 0.90
MOST_UNVERIFIED = 0.1
#: None stands for onnxruntime's quantizer.
WIDE_RECIPES = {"ort": None, "nc-rtn8": {"rtn": {"weight_bits": 8}}, "nc-rtn4": {"rtn": tools.INT4}}
#: `make benchmark` installs optimum here.
EXPORTER = HERE.absolute().parent / "build" / "speech-venv" / "bin" / "python"


class Row(NamedTuple):
    name: str
    recipe: str
    #: The task's figure, and the figures from which the model is clearly good and clearly bad.
    figure: float
    good: float
    bad: float
    report: nc_onnx.Report

    @property
    def right_verdict(self) -> str | None:
        """None where the figure lies between the two lines."""
        harm = (self.figure - self.good) / (self.bad - self.good)
        return "accurate" if harm <= 0 else "inaccurate" if harm >= 1 else None

    @property
    def is_wrong(self) -> bool:
        return bool(self.right_verdict) and self.report.verdict not in (
            self.right_verdict,
            "unverified",
        )


def recipes(name: str) -> list[str]:
    peers = [r for r in RECIPES[name] if r.startswith(("ort", "nncf")) and r != "ort-percentile"]
    return ["nc-default", "nc-static", "nc-rtn2", *peers]


def spread(feeds: list[Feed]) -> list[Feed]:
    """Return as many batches as hold SAMPLES samples, evenly spread over the data."""
    count = min(len(feeds), SAMPLES // len(next(iter(feeds[0].values()))))
    return [feeds[index] for index in np.linspace(0, len(feeds), count, False).astype(int)]


def unseen(data: Path, name: str, part: str = "eval") -> list[Feed]:
    """Return 64 images, sentences or passages."""
    feeds = [feed for feed, _ in scoring.batches(data, name, part)]
    if name == "smollm2":
        cuts = (slice(0, TOKENS), slice(-TOKENS, None))
        feeds = [{key: v[:, cut] for key, v in feed.items()} for feed in feeds for cut in cuts]
    return spread(feeds)


def kept_figure(path: Path, score: Callable[[Path], float]) -> float:
    """Return the task's figure, which is kept beside the model until that is written again."""
    cache = path.with_suffix(".agreement.json")
    if not cache.exists() or cache.stat().st_mtime < path.stat().st_mtime:
        cache.write_text(json.dumps(score(path)))
    return float(json.loads(cache.read_text()))


def reference_rows(args: argparse.Namespace, name: str) -> Iterator[Row]:
    samples = unseen(args.data, name)
    for recipe in (r for r in recipes(name) if r in (args.recipes or [r])):
        path = args.zoo / "quantized" / f"{name}.{recipe}.onnx"
        if path.exists() or in_fresh_process("tools.py", args.data, args.zoo, name, recipe, path):
            figure = kept_figure(path, partial(scoring.agreement, args.data, args.zoo, name))
            report = nc_onnx.compare(args.zoo / f"{name}.onnx", path, data=samples)
            yield Row(name, recipe, figure, GOOD, BAD, report)


def wide_rows(args: argparse.Namespace, name: str) -> Iterator[Row]:
    if not (args.zoo / "wide" / f"{name}.npz").exists():
        subprocess.run([EXPORTER, HERE / "wide_export.py", args.data, args.zoo, name], check=True)
    source = wide.source(args.zoo, name)
    samples = spread(wide.feeds(args.zoo, name, "eval"))
    for recipe in (r for r in WIDE_RECIPES if r in (args.recipes or [r])):
        path = args.zoo / "quantized" / f"{name}.{recipe}.onnx"
        if not path.exists() and WIDE_RECIPES[recipe] is None:
            wide.peer(args.zoo, name, path)
        elif not path.exists():
            nc_onnx.quantize(source, path, WIDE_RECIPES[recipe], verify=False)
        figure = kept_figure(path, partial(wide.figure, args.zoo, name))
        report = nc_onnx.compare(source, path, data=samples)
        yield Row(name, recipe, figure, wide.MODELS[name].good, wide.MODELS[name].bad, report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with imagenet, sst2 and wikitext2")
    parser.add_argument("zoo", type=Path, help="the folder that export.py wrote the models to")
    parser.add_argument("--models", nargs="+", default=[*RECIPES, *wide.MODELS])
    parser.add_argument("--recipes", nargs="+", help="default: all")
    args, _ = parser.parse_known_args()  # `make benchmark` passes run.py's options too
    (args.zoo / "quantized").mkdir(exist_ok=True)
    print("| Model | Recipe | Task figure | Verdict | Because |\n" + "|---" * 5 + "|")
    makers = dict.fromkeys(RECIPES, reference_rows) | dict.fromkeys(wide.MODELS, wide_rows)
    rows = []
    for name in filter(makers.__contains__, args.models):
        for row in makers[name](args, name):
            verdict = row.report.verdict + " (WRONG)" * row.is_wrong
            cells = name, row.recipe, f"{row.figure:.3f}", verdict, row.report.reason
            print(f"| {' | '.join(cells)} |", flush=True)
            rows.append(row._replace(report=nc_onnx.Report.from_dict(row.report.to_dict())))

    wrong = sum(row.is_wrong for row in rows)
    print(f"\nOf {len(rows)} verdicts, {wrong} are wrong.")
    groups = {
        "on the reference models": [row for row in rows if row.name in RECIPES],
        "that are clear on other tasks": [
            r for r in rows if r.name in wide.MODELS and r.right_verdict
        ],
    }
    has_failed = wrong > 0
    for title, group in groups.items():
        unverified = sum(row.report.verdict == "unverified" for row in group)
        print(f"Of the {len(group)} {title}, {unverified} are unverified.")
        has_failed |= unverified > MOST_UNVERIFIED * len(group)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
