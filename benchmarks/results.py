"""Jobs, and the folder that keeps each job's result with what that result depends on."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: What a job measured. A job that failed has the one key "failure".
Figures = dict[str, Any]
#: The key of `Job.depends` under which a job has the hash of our source, if it depends on that.
SOURCE = "nc_onnx"


@dataclass(frozen=True)
class Job:
    """One step of steps.py, for one model and one recipe."""

    step: str
    model: str
    recipe: str
    #: The versions, inputs and hardware for which the result holds.
    depends: Mapping[str, str] = field(default_factory=dict)
    #: The names of the jobs whose files it reads. They stand before it in any list of jobs.
    needs: tuple[str, ...] = ()
    #: Whether it times several threads, so that no other job may run beside it.
    runs_alone: bool = False

    @property
    def name(self) -> str:
        return f"{self.step}/{self.model}/{self.recipe}"


class Results:
    """A folder with a JSON file for each finished job."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, job: Job, suffix: str = ".json") -> Path:
        return self.folder / f"{job.name.replace('/', '.')}{suffix}"

    def current(self, jobs: Iterable[Job]) -> dict[str, dict[str, Any]]:
        """Return the stored results that still hold, by the names of their jobs.

        A result holds if it depends on what its job does now, and was made from the very results
        that its needs have now. So a model that is made again is also scored and timed again.
        """
        found: dict[str, dict[str, Any]] = {}
        for job in jobs:
            try:
                stored = json.loads(self.path(job).read_text("utf-8"))
            except FileNotFoundError:
                continue
            if stored["depends"] == job.depends and stored["used"] == _ids(job, found):
                found[job.name] = stored
        return found

    def save(self, job: Job, figures: Figures, current: Mapping[str, Any]) -> None:
        """Store what a job measured. `current` holds the results that it started from."""
        stored = {
            "id": uuid.uuid4().hex,
            "depends": job.depends,
            "used": _ids(job, current),
            "figures": figures,
        }
        draft = self.path(job, ".draft")
        draft.write_text(json.dumps(stored, indent=1), "utf-8")
        draft.replace(self.path(job))

    def forget(self, job: Job) -> None:
        self.path(job).unlink(missing_ok=True)

    def pending(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs that lack a result and can still get one, since no need has failed."""
        current = self.current(jobs)
        lost = {name for name, stored in current.items() if "failure" in stored["figures"]}
        for job in jobs:
            if lost.intersection(job.needs):
                lost.add(job.name)
        return [job for job in jobs if job.name not in current and job.name not in lost]


def _ids(job: Job, current: Mapping[str, Any]) -> dict[str, str | None]:
    return {name: current[name]["id"] if name in current else None for name in job.needs}
