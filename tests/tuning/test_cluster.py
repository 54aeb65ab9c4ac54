import os

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

import nc_onnx
from nc_onnx.tuning.cluster import Cluster
from tests.models.tuning_models import Clock, Fidelity, planted

SPACE = {"static_quant": {"per_channel": [False, True], "reduce_range": [True, False]}}


@pytest.fixture(scope="module")
def cluster():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=50,
        ) as cluster,
    ):
        yield cluster


def test_everything_listens_on_loopback(cluster):
    processes = [psutil.Process(), *(psutil.Process(n.pid) for n in cluster.workers.values())]
    sockets = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


def test_a_worker_killed_in_mid_trial_changes_nothing(cluster, tmp_path):
    model, samples = planted(5, (2,))
    score, marker, driver = Fidelity(model, samples), tmp_path / "died", os.getpid()

    def evaluate(path):
        assert os.getpid() != driver
        result = score(path)
        if result < 1 and not marker.exists():
            marker.touch()
            os._exit(1)
        return result

    options = {"data": samples, "tolerable_loss": 0.001}
    remote = nc_onnx.tune(
        model, None, SPACE, eval_fn=evaluate, cluster=cluster.scheduler_address, **options
    )
    serial = nc_onnx.tune(model, None, SPACE, eval_fn=score, **options)
    assert marker.exists() and remote.goal_met and remote.model == serial.model
    assert [t.score for t in remote.trials] == [t.score for t in serial.trials]


def test_a_trial_that_kills_every_worker_is_recorded(cluster):
    model, _ = planted(2, ())
    fatal = nc_onnx.quantize(model, None, {"rtn": {"weight_bits": 2}}).report.quantized_bytes

    def evaluate(path):
        return os._exit(1) if os.path.getsize(path) == fatal else 1

    with Client(cluster, set_as_default=False) as client:
        space = {"rtn": {"weight_bits": [2, 4]}}
        result = nc_onnx.tune(model, None, space, eval_fn=evaluate, cluster=client)
        assert client.status == "running"
    assert "died" in result.trials[0].error and result.best.number == 2


def test_a_dead_shipment_condemns_no_trial(cluster, monkeypatch):
    """Dask fails the task that carries the model, too, if it was on a worker that died."""
    model, _ = planted(2, ())
    baseline = Cluster.score

    def then_lose_the_shipment(self, model, configs):
        scored = baseline(self, model, configs)
        self._shipment = self._submit(os._exit, 1)
        return scored

    monkeypatch.setattr(Cluster, "score", then_lose_the_shipment)
    options = {"objective": "smallest", "cluster": cluster.scheduler_address}
    space = {"rtn": {"weight_bits": [2, 4]}}
    result = nc_onnx.tune(model, None, space, eval_fn=lambda path: 1, **options)
    assert [trial.error for trial in result.trials] == ["", ""]


def test_figures_come_from_the_workers_and_timings_from_here(cluster, monkeypatch):
    model, _ = planted(2, ())
    Clock(monkeypatch, {2: 9, 4: 3, 8: 5})
    result = nc_onnx.tune(
        model,
        None,
        {"rtn": {"weight_bits": [2, 4, 8]}},
        eval_fn=lambda path: {"top1": 1, "process": os.getpid()},
        score="top1",
        objective="fastest",
        cluster=cluster.scheduler_address,
    )
    assert [trial.latency_ms for trial in result.trials] == pytest.approx([9, 3, 5])
    assert result.best.number == 2 and result.best.figures["process"] != os.getpid()


def test_a_built_in_metric_travels_with_its_labels(cluster):
    model, samples = planted(2, ())
    labelled = [(sample, sample["x"].argmax(-1)) for sample in samples]
    options = {"data": labelled, "metric": "accuracy", "max_trials": 1}
    remote = nc_onnx.tune(model, cluster=cluster.scheduler_address, **options)
    serial = nc_onnx.tune(model, **options)
    assert (remote.baseline, remote.best.score) == (serial.baseline, serial.best.score)
