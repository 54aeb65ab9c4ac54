"""Run the benchmark's jobs that lack a current result, or write the docs from the results.

A job is named STEP/MODEL/RECIPE, such as score/minilm/default. Several runs may share a ZOO.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import plan, runner, setting
from benchmarks.recipes import RECIPES
from benchmarks.results import SOURCE, Figures, Job, Results
from benchmarks.setting import NOT_INSTALLED, ROOT, Folders

#: A quantizer that needs more processor time counts as failed.
MOST_SECONDS = 900
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def _failure(status: int, log: str) -> str:
    if status == -signal.SIGXCPU:
        return f"not done in {MOST_SECONDS // 60} minutes"
    if status < 0:
        return signal.Signals(-status).name
    errors = re.findall(r"^[\w.]*?(\w+: .*)", log.rpartition("Traceback")[2], re.M)
    # The results are published, so they keep no folders of this machine.
    return re.sub(r"/\S+/", "", errors[0])[:200] if errors else f"exit status {status}"


def perform(folders: Folders, results: Results, job: Job) -> Figures:
    """Run a job in a fresh process on one thread."""
    python = folders.python(RECIPES[job.recipe].environment if job.step == "make" else "")
    variables = {
        **os.environ,
        **dict.fromkeys(THREAD_VARIABLES, "1"),
        "ORT_DISABLE_TELEMETRY": "1",
        "NODE_PATH": str(folders.build / "node_modules"),
        # Quark looks for its environment's ninja on the PATH.
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    command = [python, "-m", "benchmarks.steps", *folders, job.step, job.model, job.recipe]
    # Under this limit Linux counts processor time in ticks of some milliseconds, which is too
    # coarse to time a model. So only the quantizers run under it.
    seconds = (MOST_SECONDS, MOST_SECONDS + 10)
    is_limited = job.step == "make"
    limit = partial(resource.setrlimit, resource.RLIMIT_CPU, seconds) if is_limited else None
    log = results.path(job, ".log")
    before = os.times()
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as stream:
        status = subprocess.call(
            command, cwd=folder, env=variables, stdout=stream, stderr=stream, preexec_fn=limit
        )
        if status in (-signal.SIGINT, -signal.SIGTERM):
            sys.exit(f"{job.name} was interrupted. The same command resumes.")
        written = Path(folder, "figures.json")
        if written.exists():
            figures = json.loads(written.read_bytes())
        else:
            figures = {"failure": _failure(status, log.read_text("utf-8", "replace"))}
    if SOURCE in job.depends and job.depends[SOURCE] != setting.source_hash():
        sys.exit("The source of nc_onnx changed during the run. Start it again.")
    after = os.times()
    spent = sum(after[2:4]) - sum(before[2:4])
    print(f"{job.name} ({spent:.0f} s): {json.dumps(figures)}", flush=True)
    return figures


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("action", choices=["run", "status", "publish"])
    parser.add_argument("data", type=Path, help="the folder with imagenet, sst2 and wikitext2")
    parser.add_argument("zoo", type=Path, help="the folder of the exported models")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="has the environments")
    parser.add_argument("--part", choices=["cpu", "targets"], help="default: both")
    jobs = {"nargs": "+", "metavar": "PATTERN"}
    parser.add_argument("--only", **jobs, default=["*"], help="these jobs, and what they need")
    parser.add_argument("--skip", **jobs, default=[], help="not these, unless others need them")
    parser.add_argument("--redo", **jobs, default=[], help="first forget the results of these")
    parser.add_argument("--peers", action="store_true", help="only jobs that run none of our code")
    parser.add_argument("--partial", action="store_true", help="publish although jobs are left")
    return parser


def _chosen(jobs: list[Job], args: argparse.Namespace) -> list[Job]:
    skipped = runner.matching(jobs, args.skip)
    chosen = [job for job in runner.matching(jobs, args.only) if job not in skipped]
    if args.part:
        on_targets = runner.with_needs(jobs, [j for j in jobs if j.step in plan.TARGET_STEPS])
        own = [job for job in on_targets if SOURCE in job.depends]
        chosen = [job for job in chosen if (job in own) == (args.part == "targets")]
    if args.peers:
        chosen = [job for job in chosen if SOURCE not in job.depends]
    return runner.with_needs(jobs, chosen)


def status(jobs: list[Job], results: Results) -> int:
    """Print what is left and what failed. Return 1 if one of our own jobs did."""
    current = results.current(jobs)
    pending = Counter(job.step for job in results.pending(jobs))
    print(f"{len(current)} of {len(jobs)} jobs have a result. Left: {dict(pending) or 'none'}.")
    has_failed = False
    for name, stored in current.items():
        if "failure" in stored["figures"]:
            print(f"{name} failed: {stored['figures']['failure']}")
            has_failed |= SOURCE in stored["depends"]
    return int(has_failed)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    for part in ("imagenet", "sst2", "wikitext2"):
        if not (args.data / part).is_dir():
            parser.error(f"{args.data / part} is missing; docs/benchmarks.md describes the layout")
    folders = Folders(args.data.absolute(), args.zoo.absolute(), args.build.absolute())
    results = Results(folders.zoo / "results")
    jobs = plan.all_jobs(folders)
    if args.action == "publish":
        from benchmarks import page

        has_failed = status(jobs, results)
        if results.pending(jobs) and not args.partial:
            parser.error("jobs are left, or their results are stale; run them, or pass --partial")
        return page.publish(results.current(jobs)) | has_failed

    chosen = _chosen(jobs, args)
    if not chosen:
        parser.error("no job matches; a job's name is like score/minilm/default")
    if args.action == "run":
        for job in chosen:
            for lacking in (key for key, value in job.depends.items() if value == NOT_INSTALLED):
                parser.error(f"{job.name} lacks its {lacking}; run it through make, or skip it")
        for job in runner.matching(jobs, args.redo):
            results.forget(job)
        runner.run(chosen, results, partial(perform, folders, results))
    return status(chosen, results)


if __name__ == "__main__":
    sys.exit(main())
