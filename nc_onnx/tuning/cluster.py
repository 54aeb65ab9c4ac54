"""Run trials on a Dask cluster. Models travel as bytes, so no file system need be shared."""

from __future__ import annotations

import contextlib
import math
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.data import Samples
from nc_onnx.errors import ConfigError, MissingExtraError
from nc_onnx.files import Guard
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import save_model
from nc_onnx.graph.source import Source
from nc_onnx.run.run import Run
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.goal import TuningError
from nc_onnx.tuning.runner import Attempt, Entry, Order, Runner, explain
from nc_onnx.tuning.scorers import MODEL_FILE, Scored
from nc_onnx.tuning.workload import Workload

_WAIT_FOR_WORKERS_SECONDS = 120
_POLL_SECONDS = 1.0

Files = dict[str, bytes]


def _packed(model: ir.Model) -> Files:
    """A model's files, by name. A model of over 2 GB has two."""
    with private_folder() as folder:
        save_model(model, folder / MODEL_FILE)
        return {file.name: file.read_bytes() for file in folder.iterdir()}


def _unpacked(files: Files) -> ir.Model:
    if len(files) == 1:
        return load_model(files[MODEL_FILE], check_weights=False)
    with private_folder() as folder:  # The weights stay mapped when their file is deleted.
        for name, content in files.items():
            (folder / Path(name).name).write_bytes(content)
        return load_model(folder / MODEL_FILE, check_weights=False)


def _in_memory(samples: Samples | None) -> Samples | None:
    if samples is None:
        return None
    labels = samples.labels and [{"label": label} for label in samples.labels]
    return samples.with_feeds(list(samples), labels or None)


class _Shipment:
    """A runner in a form that can be sent. Not a dataclass, since Dask would take it apart."""

    def __init__(self, runner: Runner) -> None:
        run = runner.workload.run
        self.files = _packed(run.model)
        self.source = Source(run.source.size, guard=Guard(), path=run.source.path)
        # The target goes as an object, because the workers may not have it registered.
        self.arguments = replace(run.arguments, target=run.settings().target)
        self.samples = _in_memory(run.samples), _in_memory(run.eval_samples)
        self.folder = run.siblings, run.keeps_external_data
        self.scorer = runner.scorer

    def arrive(self) -> _Shipment:
        return self

    def runner(self) -> Runner:
        """A runner for one task on a worker."""
        model = _unpacked(self.files)
        run = Run(model, self.source, self.arguments, *self.samples, *self.folder)
        return Runner(Workload(run), self.scorer)


def _score(files: Files | None, configs: Sequence[BaseConfig], shipment: _Shipment) -> Scored:
    return shipment.runner().score(None if files is None else _unpacked(files), configs)


def _attempt(order: Order, shipment: _Shipment) -> tuple[Attempt, Files]:
    attempt = shipment.runner().attempt(order)
    files = _packed(attempt.model) if attempt.model and attempt.entry.score is not None else {}
    return replace(attempt, model=None), files


class Cluster(Runner):
    """Runs trials with Dask. Dask itself moves a trial to another worker if its own dies."""

    def __init__(self, client: Any, runner: Runner) -> None:
        super().__init__(runner.workload, runner.scorer)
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
        """A task's result, or None if its worker died. It is released, so it cannot run again."""
        from distributed import KilledWorker

        try:
            outcome: tuple[Attempt, Files] = self._result(future, deadline)
        except KilledWorker:
            return None
        finally:
            future.release()
        return outcome

    def _alone(self, order: Order, deadline: float) -> tuple[Attempt, Files]:
        """Run an order again by itself, since Dask blames all tasks that a dead worker had."""
        start = time.monotonic()
        self._shipment = self._ship()
        outcome = self._outcome(self._submit(partial(_attempt, order), self._shipment), deadline)
        if outcome is not None:
            return outcome
        self._shipment = self._ship()
        error = "Every worker that ran this trial died. It may need more memory."
        return Attempt(Entry(error=error, seconds=time.monotonic() - start)), {}

    def score(self, model: ir.Model | None, configs: Sequence[BaseConfig]) -> Scored:
        files = None if model is None else _packed(model)
        future = self._submit(partial(_score, files, configs), self._shipment)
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
                attempt, files = outcome
                yield replace(attempt, model=_unpacked(files) if files else None)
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
