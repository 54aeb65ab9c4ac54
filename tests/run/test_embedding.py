"""What a framework needs of a run: progress, cancelling, log records, pickles and bytes."""

import gc
import logging
import pickle
import weakref

import pytest

import nc_onnx
from nc_onnx import testing
from nc_onnx.plugin import Stage, register_stage
from tests.models.builder import sqnr


class Stop(Exception):
    pass


def test_progress_counts_each_steps_items_and_changes_nothing():
    (model, samples), calls = testing.mlp(), []
    told = nc_onnx.quantize(
        model, None, "static_quant", data=samples, progress=lambda *c: calls.append(c)
    )
    assert [c[1:] for c in calls if c[0] == "Calibrating"] == [(done, 8) for done in range(9)]
    assert told.model == nc_onnx.quantize(model, None, "static_quant", data=samples).model


def test_an_exception_at_any_call_cancels_and_leaves_the_output_as_it_was(tmp_path):
    (model, samples), output, calls = testing.mlp(4), tmp_path / "out.onnx", []
    nc_onnx.quantize(model, output, "gptq", data=samples, progress=lambda *c: calls.append(c))
    output.write_bytes(b"earlier")
    for last in {*range(0, len(calls), 4), len(calls) - 1}:
        left = iter(range(last))

        def progress(step, done, total, left=left):
            if next(left, None) is None:
                raise Stop(step)

        with pytest.raises(Stop, match=calls[last][0]):
            nc_onnx.quantize(model, output, "gptq", data=samples, progress=progress)
        assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [
            ("out.onnx", b"earlier")
        ]


def test_progress_must_be_callable():
    with pytest.raises(nc_onnx.ConfigError, match="progress must be a function"):
        nc_onnx.quantize(testing.mlp()[0], progress=True)


def test_steps_and_warnings_are_logged(caplog):
    with caplog.at_level(logging.INFO, "nc_onnx"):
        report = nc_onnx.quantize(testing.mlp()[0], config="rtn").report
    records = [(r.levelname, r.message) for r in caplog.records if r.name == "nc_onnx"]
    assert ("INFO", "Quantizing with rtn") in records
    assert [text for level, text in records if level == "WARNING"] == report.warnings != []


def test_without_a_handler_nothing_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("nc_onnx"), "propagate", False)
    nc_onnx.quantize(testing.mlp()[0], config="rtn")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("call", [nc_onnx.quantize, nc_onnx.tune])
def test_a_pickled_result_has_its_model_report_and_statistics(call, tmp_path):
    model, samples = testing.mlp()
    (source := tmp_path / "float.onnx").write_bytes(model.SerializeToString())
    result = call(source, config="static_quant", data=samples)
    copy = pickle.loads(pickle.dumps(result))
    assert (type(copy), copy.model, copy.report) == (type(result), result.model, result.report)
    again = nc_onnx.quantize(model, config=copy.report.recipe, statistics=copy.statistics)
    assert again.model == result.model
    with pytest.raises(nc_onnx.OutputError, match="overwrite"):
        copy.save(source)


def test_a_model_too_large_for_a_proto_pickles_as_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr("nc_onnx.run.result.MAX_PROTO_BYTES", 100)
    result = nc_onnx.quantize(testing.mlp()[0], config="rtn")
    with pytest.raises(nc_onnx.OutputError, match="Save it first"):
        pickle.dumps(result)
    result.save(tmp_path / "out.onnx")
    assert pickle.loads(pickle.dumps(result)).model == result.model


def test_a_model_may_be_bytes():
    model, samples = testing.mlp()
    result = nc_onnx.quantize(content := model.SerializeToString(), data=samples)
    assert result.report.float_bytes == len(content)
    assert sqnr(model, result.model, samples)[0] > 30
    assert nc_onnx.compare(content, result.model.SerializeToString()).shrink > 2


@pytest.mark.parametrize("has_data", [True, False])
def test_a_result_does_not_keep_the_fit_alive(has_data):
    (model, samples), contexts = testing.mlp(), []
    register_stage("peek", Stage.ROUND)(lambda context, _: contexts.append(weakref.ref(context)))
    try:
        result = nc_onnx.quantize(
            model, None, {"hqq": {}, "peek": {}}, data=samples if has_data else None
        )
    finally:
        del nc_onnx.algos_mapping["peek"]
    assert bool(result.report.layer_errors) == has_data
    gc.collect()
    assert [context() for context in contexts] == [None]


def test_cancelling_ends_a_search_and_not_only_its_trial():
    def progress(step, done, total):
        if step == "static_quant: plan":
            raise Stop

    model, samples = testing.mlp()
    with pytest.raises(Stop):
        nc_onnx.tune(
            model, config=["rtn", "static_quant"], data=samples, strategy="grid", progress=progress
        )
