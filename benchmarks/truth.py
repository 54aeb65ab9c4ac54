"""Hold the verdict of `compare` against each task's own figure, on good and bad models."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import scoring
from run import RECIPES, in_fresh_process
from scoring import Feed

import nc_onnx

SAMPLES, TOKENS = 64, 64
NEVER_ACCURATE_UNDER, NEVER_INACCURATE_FROM, MOST_UNVERIFIED = 0.90, 0.98, 0.1


def recipes(name: str) -> list[str]:
    peers = [r for r in RECIPES[name] if r.startswith(("ort", "nncf")) and r != "ort-percentile"]
    return ["nc-default", "nc-static", "nc-rtn2", *peers]


def unseen(data: Path, name: str, part: str = "eval") -> list[Feed]:
    """64 images, sentences or passages, evenly spread over the data."""
    feeds = [feed for feed, _ in scoring.batches(data, name, part)]
    if name == "smollm2":
        cuts = (slice(0, TOKENS), slice(-TOKENS, None))
        feeds = [{key: v[:, cut] for key, v in feed.items()} for feed in feeds for cut in cuts]
    count = SAMPLES // len(next(iter(feeds[0].values())))
    return [feeds[index] for index in np.linspace(0, len(feeds), count, False).astype(int)]


def task_agreement(data: Path, zoo: Path, name: str, path: Path) -> float:
    """The scorer's figure, kept beside the model until that is written again."""
    cache = path.with_suffix(".agreement.json")
    if not cache.exists() or cache.stat().st_mtime < path.stat().st_mtime:
        cache.write_text(json.dumps(scoring.agreement(data, zoo, name, path)))
    return float(json.loads(cache.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with imagenet, sst2 and wikitext2")
    parser.add_argument("zoo", type=Path, help="the folder that export.py wrote the models to")
    parser.add_argument("--models", nargs="+", default=list(RECIPES))
    parser.add_argument("--recipes", nargs="+", help="default: all")
    args, _ = parser.parse_known_args()  # `make benchmark` passes run.py's options too
    (args.zoo / "quantized").mkdir(exist_ok=True)
    print("| Model | Recipe | Task agreement | Verdict | Because |\n" + "|---" * 5 + "|")
    words, wrong = [], 0
    for name in filter(RECIPES.__contains__, args.models):
        samples = unseen(args.data, name)
        for recipe in (r for r in recipes(name) if r in (args.recipes or [r])):
            path = args.zoo / "quantized" / f"{name}.{recipe}.onnx"
            job = (args.data, args.zoo, name, recipe, path)
            if not path.exists() and not in_fresh_process("tools.py", *job):
                continue
            truth = task_agreement(args.data, args.zoo, name, path)
            report = nc_onnx.compare(args.zoo / f"{name}.onnx", path, data=samples)
            words.append(word := report.verdict)
            is_wrong = word == "accurate" and truth < NEVER_ACCURATE_UNDER
            is_wrong |= word == "inaccurate" and truth >= NEVER_INACCURATE_FROM
            wrong += is_wrong
            cells = name, recipe, f"{truth:.3f}", word + " (WRONG)" * is_wrong, report.reason
            print(f"| {' | '.join(cells)} |", flush=True)
    unverified = words.count("unverified")
    print(f"\nOf {len(words)} verdicts, {wrong} are wrong and {unverified} are unverified.")
    return int(wrong > 0 or unverified > MOST_UNVERIFIED * len(words))


if __name__ == "__main__":
    sys.exit(main())
