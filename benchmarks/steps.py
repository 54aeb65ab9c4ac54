"""The steps that a job can take. Each job runs as a process of its own, in an empty folder:

python -m benchmarks.steps DATA ZOO BUILD STEP MODEL RECIPE

It leaves its figures there, as figures.json.
"""

from __future__ import annotations

import json
import pickle
import shutil
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import inputs, peers, plan, timing
from benchmarks.inputs import Feed
from benchmarks.models import MODELS
from benchmarks.plan import FLOAT
from benchmarks.programs import Program, Work
from benchmarks.recipes import OURS, RECIPES
from benchmarks.results import Figures
from benchmarks.setting import Folders
from benchmarks.targets import TARGETS

#: The unseen samples that `compare` gets.
VERDICT_SAMPLES = 64
#: A model with this many times the harm of a clearly bad one is scored on only every eighth batch.
RUINED = 5
STRIDE = 8


def size(path: Path) -> int:
    """Return the bytes of a model file or a folder's models, with their external data."""
    files = path.glob("*.onnx*") if path.is_dir() else path.parent.glob(f"{path.name}*")
    return sum(file.stat().st_size for file in files if file.suffix != ".json")


def _verdict(report: Any) -> Figures:
    return {"verdict": report.verdict, "reason": report.reason} if report else {}


class Steps:
    """The steps for one model and recipe."""

    def __init__(self, folders: Folders, name: str, recipe: str) -> None:
        self.folders = folders
        self.name = name
        self.recipe = recipe
        self.model = MODELS[name]
        self.home = folders.zoo / "quantized" / name
        self.source = folders.zoo / self.model.source
        self.path = self._path_of(recipe)

    def _path_of(self, recipe: str) -> Path:
        if recipe == FLOAT:
            return self.source
        return self.home / recipe / ("model" if self.source.is_dir() else "model.onnx")

    def _feeds(self, part: str) -> list[Feed]:
        return list(self.model.read(self.folders, part))

    def _examples(self, count: int | None = None) -> tuple[list[Feed], list[Any]]:
        """Return the first batches of the evaluation data, and the float model's answers."""
        with (self.home / "answers.pickle").open("rb") as stream:
            feeds = list(islice(self.model.read(self.folders, "eval"), count))
            answers = [pickle.load(stream) for _ in feeds]
        return list(map(self.model.program.following, feeds, answers)), answers

    def _figures(self, want: list[Any], got: list[Any]) -> Figures:
        task = self.model.task
        error = float(task.error.compute(want, got))
        harm = float(task.coarser.compute(want, got)) if task.coarser else error
        return {"error": error, "harm": harm, "batches": len(got)}

    def answer(self) -> Figures:
        """Keep the float model's answers."""
        program = self.model.program(self.source)
        self.home.mkdir(parents=True, exist_ok=True)
        with (self.home / "answers.pickle").open("wb") as stream:
            for feed in self._feeds("eval"):
                pickle.dump(self.model.task.decode(feed, program.run(feed)), stream)
        return {"bytes": size(self.source)}

    def float_pass(self) -> Figures:
        """Time the float model on the calibration data, as a yardstick for our seconds."""
        return timing.cost(self.model.program(self.source).running(self._feeds("calib")))[1]

    def make(self) -> Figures:
        recipe = RECIPES[self.recipe]
        shutil.rmtree(self.path.parent, ignore_errors=True)
        self.path.parent.mkdir(parents=True)
        if recipe.tool != OURS:
            peers.hold_sessions_to_one_thread()
        call = partial(recipe.make, self.source, self.path, self._feeds("calib"), **recipe.options)
        report, spent = timing.cost(call)
        return {**spent, "bytes": size(self.path), **_verdict(report)}

    def score(self) -> Figures:
        """Pass over the evaluation data once, for all the tables."""
        task = self.model.task
        program = self.model.program(self.path)
        feeds, want = self._examples()

        def answer(feed: Feed) -> Any:
            return task.decode(feed, program.run(feed))

        sampled = list(map(answer, feeds[::STRIDE]))
        if task.can_sample and len(sampled) >= STRIDE:
            figures = self._figures(want[::STRIDE], sampled)
            if figures["harm"] >= RUINED * task.bad:
                return figures
        got = [answer(feed) if n % STRIDE else sampled[n // STRIDE] for n, feed in enumerate(feeds)]
        return self._figures(want, got)

    def _workloads(self, program: Program, feeds: list[Feed]) -> dict[str, Callable[[], Work]]:
        if not self.model.reads_sentences:
            return program.workloads(feeds)
        batches = inputs.text_batches(self.folders, "token_type_ids" in feeds[0])
        titles = list(batches)[: 1 if self.recipe in self.model.peers else None]
        return {title: partial(program.running, batches[title]) for title in titles}

    def _programs(self, step: str, threads: int = 1) -> list[Any]:
        baseline = self._path_of(plan.baseline(step, self.name, self.recipe))
        return [self.model.program(path, threads) for path in (baseline, self.path)]

    def speed(self, threads: int = 1) -> Figures:
        """Time the model against its baseline. Of the kinds of batch, peers get only the first."""
        feeds, _ = self._examples(1)
        theirs, ours = (self._workloads(each, feeds) for each in self._programs("speed", threads))
        return {title: timing.speed_over(theirs[title](), ours[title](), threads) for title in ours}

    def threads(self) -> Figures:
        return self.speed(threads=2)

    def long(self) -> Figures:
        """Time decoding after all the evaluation text, where the cache is much of the work."""
        context = np.int32([feed["input_ids"] for feed in self._feeds("eval")]).ravel()
        speed = timing.speed_over(*(each.decoding(context) for each in self._programs("long")))
        return {"speed": speed, "tokens": len(context)}

    def verdict(self) -> Figures:
        """Ask `compare`, on batches from all over the evaluation data."""
        import nc_onnx

        feeds = self._feeds("eval")
        count = min(len(feeds), VERDICT_SAMPLES // len(next(iter(feeds[0].values()))))
        chosen = [feeds[index] for index in np.linspace(0, len(feeds), count, False, dtype=int)]
        return _verdict(nc_onnx.compare(self.source, self.path, data=chosen, threads=1))

    def target(self) -> Figures:
        target = TARGETS[self.recipe]
        feeds, want = self._examples(target.batches)
        baseline = self._path_of(plan.baseline("target", self.name, self.recipe))
        outputs, how = target.run(baseline, self.path, feeds)
        return self._figures(want, list(map(self.model.task.decode, feeds, outputs))) | how


def perform(folders: Folders, step: str, model: str, recipe: str) -> Figures:
    if step == "scaling":
        from benchmarks import scaling

        return scaling.measure(model, int(recipe))
    if step == "releases":
        from benchmarks import releases

        return releases.try_results(folders.build / "releases")
    return getattr(Steps(folders, model, recipe), step)()


if __name__ == "__main__":
    found = perform(Folders(*map(Path, sys.argv[1:4])), *sys.argv[4:])
    Path("figures.json").write_text(json.dumps(found), "utf-8")
