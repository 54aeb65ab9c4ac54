"""The saved results, read as one row for each model and recipe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.models import MODELS
from benchmarks.plan import FLOAT, OUR_ROWS
from benchmarks.recipes import OURS, RECIPES
from benchmarks.results import Figures


class Row(NamedTuple):
    """A quantized model that was made, scored and timed."""

    model: str
    recipe: str
    error: float
    size: int
    shrink: float
    #: For each workload, the speed over the rival's model. Where that was timed, over float's too.
    over_rival: dict[str, float]
    over_float: dict[str, float]
    seconds: float
    peak_mb: int
    verdict: str

    @property
    def tool(self) -> str:
        return RECIPES[self.recipe].tool

    @property
    def speed(self) -> float:
        """The speed over float's on the main workload."""
        return next(iter(self.over_float.values()))


class Findings:
    def __init__(self, results: Mapping[str, Any]) -> None:
        """Take each job's "figures" and what they "depends" on, by the job's name."""
        self.results = results

    def of(self, step: str, model: str, recipe: str) -> Figures | None:
        """Return a job's figures, unless it failed or has not run."""
        figures = self.results.get(f"{step}/{model}/{recipe}", {}).get("figures")
        return None if figures is None or "failure" in figures else figures

    def failure(self, model: str, recipe: str) -> str | None:
        """Return why a recipe gave no model, or one that could not be measured."""
        for name, stored in self.results.items():
            if name.endswith(f"/{model}/{recipe}") and "failure" in stored["figures"]:
                return stored["figures"]["failure"]
        return None

    def depended_on(self, key: str) -> str | None:
        """Return the one version, processor or hash that the results have under `key`."""
        values = {each["depends"][key] for each in self.results.values() if key in each["depends"]}
        if len(values) > 1:
            raise ValueError(f"The results differ in {key}: {sorted(values)}. Run them again.")
        return values.pop() if values else None

    def row(self, model: str, recipe: str) -> Row | None:
        rival = MODELS[model].peers[0]
        made, scored, timed = (self.of(step, model, recipe) for step in ("make", "score", "speed"))
        rival_speeds = self.of("speed", model, rival)
        if not (made and scored and timed and rival_speeds):
            return None
        over_rival = dict.fromkeys(timed, 1.0) if recipe == rival else timed
        return Row(
            model,
            recipe,
            error=scored["error"],
            size=made["bytes"],
            shrink=self.of("answer", model, FLOAT)["bytes"] / made["bytes"],
            over_rival=over_rival,
            over_float={
                title: over_rival[title] * speed
                for title, speed in rival_speeds.items()
                if title in over_rival
            },
            seconds=made["seconds"],
            peak_mb=made["peak_mb"],
            verdict=made.get("verdict", ""),
        )

    def rows(self, model: str) -> list[Row]:
        recipes = (*OUR_ROWS[model], *MODELS[model].peers)
        return [row for recipe in recipes if (row := self.row(model, recipe))]

    def contests(self) -> list[tuple[Row, list[Row]]]:
        """Return the default's row and the peers' rows, for each model that has both."""
        found = []
        for model, (default, *_) in OUR_ROWS.items():
            ours = self.row(model, default)
            peers = [row for row in self.rows(model) if row.tool != OURS]
            if ours and peers:
                found.append((ours, peers))
        return found
