"""Work through a list of jobs, which any number of processes may share.

The locks are the kernel's, so a process that is killed leaves none behind.
"""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from benchmarks.results import Figures, Job, Results

PAUSE_SECONDS = 0.5


def matching(jobs: list[Job], patterns: Iterable[str]) -> list[Job]:
    """Return the jobs whose names match any of the shell-style patterns."""
    return [job for job in jobs if any(fnmatchcase(job.name, each) for each in patterns)]


def with_needs(jobs: list[Job], chosen: list[Job]) -> list[Job]:
    """Return the chosen jobs and all that they need, in the order of `jobs`."""
    wanted = {job.name for job in chosen}
    for job in reversed(jobs):
        if job.name in wanted:
            wanted.update(job.needs)
    return [job for job in jobs if job.name in wanted]


def run(jobs: list[Job], results: Results, perform: Callable[[Job], Figures]) -> None:
    """Perform each pending job once, in order, and return when none is left to any process."""
    results.folder.mkdir(parents=True, exist_ok=True)
    while pending := results.pending(jobs):
        waiting = {job.name for job in pending}
        ready = (job for job in pending if waiting.isdisjoint(job.needs))
        if not any(_attempt(job, jobs, results, perform) for job in ready):
            time.sleep(PAUSE_SECONDS)


def _attempt(
    job: Job, jobs: list[Job], results: Results, perform: Callable[[Job], Figures]
) -> bool:
    """Perform the job unless another process is at it. Return whether the list may have changed."""
    with results.path(job, ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        current = results.current(with_needs(jobs, [job]))
        if job.name not in current and all(name in current for name in job.needs):
            # The job overwrites its files, so its old result must not outlive an interruption.
            results.forget(job)
            with _machine(results, job.runs_alone):
                results.save(job, perform(job), current)
    return True


@contextlib.contextmanager
def _machine(results: Results, alone: bool) -> Iterator[None]:
    """Hold the machine, alone or shared. The gate keeps others from overtaking one who waits."""
    with (results.folder / "machine.lock").open("w") as machine:
        with (results.folder / "gate.lock").open("w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(machine, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
