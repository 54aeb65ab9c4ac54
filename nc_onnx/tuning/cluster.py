"""Run trials on a Dask cluster. Models travel as bytes, so no file system need be shared."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, MissingExtraError
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import save_model
from nc_onnx.graph.source import Source
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.goal import TuningError
from nc_onnx.tuning.metrics import Scored
from nc_onnx.tuning.runner import MODEL_FILE, Attempt, Entry, Order, Runner, explain
from nc_onnx.tuning.workload import Workload

_WAIT_FOR_WORKERS_SECONDS = 120
_POLL_SECONDS = 1.0

Files = dict[str, bytes]


def _read(folder: Path) -> Files:
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def _write(files: Files, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    return folder


def _in_memory(samples: Samples | None) -> Samples | None:
    if samples is None:
        return None
    labels = samples.labels and [{"label": label} for label in samples.labels]
    return Samples(
        list(samples), labels=labels or None, notices=samples.notices, synthetic=samples.synthetic
    )


class _Shipment:
    """A runner in a form that can be sent. Not a dataclass, since Dask would take it apart."""

    def __init__(self, runner: Runner) -> None:
        work = runner.workload
        with private_folder() as folder:
            save_model(work.model, folder / MODEL_FILE)
            self.files = _read(folder)
        self.samples = _in_memory(work.samples)
        is_same = work.eval_samples is work.samples
        self.eval_samples = self.samples if is_same else _in_memory(work.eval_samples)
        self.settings = (
            Source(work.source.size),
            replace(work.arguments, target=work.settings().target),
        )
        self.evaluate = runner.evaluate

    def arrive(self) -> _Shipment:
        return self

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Runner]:
        with private_folder() as scratch:
            path = _write(self.files, scratch) / MODEL_FILE
            workload = Workload(load_model(path), *self.settings, self.samples, self.eval_samples)
            yield Runner(workload, self.evaluate, scratch, str(path))


def _baseline(configs: Sequence[BaseConfig], shipment: _Shipment) -> Scored:
    with shipment.unpacked() as runner:
        return runner.baseline(configs)


def _attempt(order: Order, shipment: _Shipment) -> tuple[Attempt, Files]:
    with shipment.unpacked() as runner:
        attempt = runner.attempt(order)
        files = _read(attempt.folder) if attempt.folder and attempt.entry.score is not None else {}
        return replace(attempt, folder=None), files


class Cluster(Runner):
    """Runs trials with Dask. Dask itself moves a trial to another worker if its own dies."""

    def __init__(self, client: Any, runner: Runner) -> None:
        super().__init__(runner.workload, runner.evaluate, runner.scratch)
        self._client = client
        self._runner = runner
        self._shipment = self._ship()

    def _ship(self) -> Any:
        # Scattered data dies with its worker. A task's result is made again by the scheduler.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            try:
                return self._submit(_Shipment.arrive, _Shipment(self._runner))
            except Exception as error:  # each serialiser has its own errors
                raise ConfigError(
                    f"The evaluation cannot be sent to the workers ({explain(error)}). Open "
                    "sessions, files and locks inside eval_fn, not outside it."
                ) from error

    def _submit(self, function: Any, *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, key=f"nc-onnx-{uuid.uuid4().hex}")

    def width(self) -> int:
        return max(1, int(sum(self._client.nthreads().values())))

    def _wait(self, future: Any, deadline: float) -> None:
        last_seen = time.monotonic()
        while not future.done():
            now = time.monotonic()
            if now > deadline:
                raise TimeoutError("the time budget ran out")
            if self._client.nthreads():
                last_seen = now
            elif now > last_seen + _WAIT_FOR_WORKERS_SECONDS:
                raise TuningError("The cluster has no workers. Start some, and run again.")
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=min(_POLL_SECONDS, deadline - now))

    def _result(self, future: Any, deadline: float) -> Any:
        self._wait(future, deadline)
        return future.result()

    def _outcome(self, future: Any, deadline: float) -> tuple[Attempt, Files] | None:
        """None if a worker died. Dask then forgets the task, and so can never run it again."""
        from distributed import KilledWorker

        try:
            outcome: tuple[Attempt, Files] = self._result(future, deadline)
        except KilledWorker:
            return None
        finally:
            future.release()
        return outcome

    def _alone(self, order: Order, deadline: float) -> tuple[Attempt, Files]:
        """Dask blames every task on a dead worker: those that only waited, and the shipment."""
        start = time.monotonic()
        self._shipment = self._ship()
        outcome = self._outcome(self._submit(partial(_attempt, order), self._shipment), deadline)
        if outcome is not None:
            return outcome
        self._shipment = self._ship()
        error = "Every worker that ran this trial died. It may need more memory."
        return Attempt(Entry(error=error, seconds=time.monotonic() - start)), {}

    def baseline(self, configs: Sequence[BaseConfig]) -> Scored:
        future = self._submit(partial(_baseline, configs), self._shipment)
        scored: Scored = self._result(future, math.inf)
        return scored

    def run(self, orders: Sequence[Order], deadline: float) -> Iterator[Attempt]:
        futures = [self._submit(partial(_attempt, order), self._shipment) for order in orders]
        outcomes = (self._outcome(future, deadline) for future in futures)
        fetched: list[tuple[Attempt, Files] | None] = []
        try:
            for order in orders:
                outcome = fetched.pop(0) if fetched else next(outcomes)
                if outcome is None:
                    # A result that stayed on a worker would die with it, and be computed again.
                    fetched.extend(outcomes)
                    outcome = self._alone(order, deadline)
                yield replace(outcome[0], folder=_write(outcome[1], self.scratch))
        except TimeoutError:
            return
        except TuningError:
            raise
        except Exception as error:  # not the trial's fault, so it must not be recorded
            raise TuningError(
                f"The cluster could not run a trial ({explain(error)}). Check that the "
                "workers have nc-onnx, its plugins and the evaluation's modules."
            ) from error
        finally:
            for future in futures:
                future.release()


@contextlib.contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """A client for `cluster`, which is one already or a scheduler's address. Starts no server."""
    try:
        import distributed
    except ImportError as error:
        raise MissingExtraError(
            "Running trials on a cluster needs Dask: pip install distributed (the dask extra)."
        ) from error
    if isinstance(cluster, distributed.Client):
        yield cluster
        return
    # Given no address, a Client would start a cluster of its own, with a public dashboard.
    if not isinstance(cluster, str) or not cluster.strip():
        raise ConfigError(f"cluster must be a Dask Client or an address, not {cluster!r}.")
    try:
        client = distributed.Client(cluster, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise TuningError(
            f"Cannot reach the scheduler at {cluster} ({error}). Check the address."
        ) from error
    with client:
        yield client
