"""The report's verdicts, formats, page and command-line flag."""

import dataclasses
import json
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import nc_onnx
from nc_onnx.cli import main
from nc_onnx.measure.closeness import Closeness
from nc_onnx.report.model import Report, TrialReport
from tests.measure.test_layer_errors import STATIC, chain, with_weights
from tests.models import networks, traps
from tests.models.builder import GraphBuilder, value, worst_sqnr_db
from tests.paths import FIXTURES
from tests.report.test_formats import holds

pytestmark = pytest.mark.filterwarnings("ignore::nc_onnx.errors.NcOnnxWarning")

FIXTURE = FIXTURES / "report_v1.json"
ODD_NAME = '</pre><b id="odd">&amp; \'é\n'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.attributes, self.texts, self._tag = [], {}, ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.attributes.extend(name for name, _ in attributes)
        self._tag = tag
        self.texts.setdefault(tag, []).append("")

    def handle_endtag(self, tag):
        self._tag = ""

    def handle_data(self, data):
        if self._tag:
            self.texts[self._tag][-1] += data


def is_inaccurate(report):
    return any("inaccurate" in warning for warning in report.warnings)


def test_a_report_of_version_1_loads_whole_and_claims_nothing():
    report, stored = Report.load(FIXTURE), json.loads(FIXTURE.read_text())
    assert report.goal_met is False
    assert report.trials[1].error == "out of memory"
    assert report.layer_errors[0].input.clip_high == 2.55
    written = report.to_dict(layer_errors=True)
    assert holds(written, {**stored, "version": 3})
    assert report.verdict == "unverified" and "only SQNR" in str(report)
    warned = {**stored, "warnings": ["The quantized model is inaccurate: output 'y' has..."]}
    assert Report.from_dict(warned).verdict == "inaccurate"


@pytest.mark.parametrize(
    "damage",
    [{"version": 99}, {"layer_errors": [{}]}, {"trials": 3}, {"checks": [{"findings": 1}]}],
)
def test_a_damaged_report_is_refused(damage):
    with pytest.raises(nc_onnx.NcOnnxError, match="report"):
        Report.from_dict({**json.loads(FIXTURE.read_text()), **damage})


@pytest.mark.parametrize(("met", "word"), [(True, "met"), (False, "missed")])
def test_the_verdict_comes_first_and_then_the_goal(met, word):
    report = dataclasses.replace(Report.load(FIXTURE), goal_met=met)
    verdict, goal, *_ = str(report).splitlines()
    assert verdict.startswith("Verdict  unverified: ")
    assert goal.startswith(f"Goal     {word} after 2 trial")
    texts = Page(report.to_html()).texts
    assert texts["h1"] == ["The model is unverified"]
    assert texts["b"][0].startswith(f"The goal was {word}")


def test_a_score_that_is_not_a_number_can_be_saved(tmp_path):
    Report(2, 1, trials=[TrialReport(1, "rtn", float("nan"))]).save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json").trials[0].score is None


def test_names_stay_text_and_the_snippet_runs():
    model, samples = chain(3, sensitive=(1,))
    next(node for node in model.graph.node if node.name == "layer1").name = ODD_NAME
    report = nc_onnx.quantize(model, None, STATIC, data=samples).report
    report.trials, report.raised_layers = [TrialReport(1, ODD_NAME, error=ODD_NAME)], []
    page = Page(report.to_html())
    assert page.texts["h1"] == ["The model is inaccurate"]
    assert not {"id", "src", "href"} & set(page.attributes)
    assert "script" not in page.texts
    assert ODD_NAME.replace("\n", "\\n") in page.texts["code"]
    remedy = json.loads(page.texts["pre"][0])
    assert remedy["mixed_precision"]["layers"] == {ODD_NAME: "float_compute"}
    better = nc_onnx.quantize(model, None, remedy, data=samples).report
    assert worst_sqnr_db(better) > worst_sqnr_db(report) + 6


@pytest.mark.parametrize("config", [None, {"rtn": {"weight_bits": 8, "weight_group_size": 16}}])
def test_the_page_s_short_recipe_makes_the_same_model(config):
    model, samples = networks.mlp()
    result = nc_onnx.quantize(model, None, config, data=samples)
    snippet = Page(result.report.to_html()).texts["pre"][0]
    assert "null" not in snippet
    assert nc_onnx.quantize(model, None, json.loads(snippet), data=samples).model == result.model


def test_without_data_the_page_claims_nothing():
    report = nc_onnx.quantize(networks.mlp()[0], None, "dynamic_quant").report
    assert report.layer_errors == []
    assert Page(report.to_html()).texts["h1"] == ["The model is unverified"]


def tokens_model(junk, classes=8):
    """The output is wrong by `junk` wherever the mask is 0."""
    g = GraphBuilder()
    mask = g.op("Cast", ["attention_mask"], "mask", to=TensorProto.FLOAT)
    padded = g.op("Sub", [g.const("one", 1), mask], "padded")
    padded = g.op("Unsqueeze", [padded, g.const("axes", [2], np.int64)], "column")
    error = g.op("Mul", [padded, g.const("junk", junk)], "error")
    g.op("Add", [g.linear("x", "h", 16, classes), error], "y")
    g.op("ReduceMean", ["y"], "pooled", axes=[1], keepdims=0)
    inputs = [value("x", ["N", "T", 16]), value("attention_mask", ["N", "T"], TensorProto.INT64)]
    outputs = [value("y", ["N", "T", classes]), value("pooled", ["N", classes])]
    sample = {"x": g.normal(2, 8, 16), "attention_mask": (np.arange(8) < [[8], [3]]).astype(int)}
    return g.model(inputs, outputs), [sample]


def test_padded_positions_do_not_count():
    (model, samples), (other, _) = tokens_model(0), tokens_model(50)
    tokens, pooled = nc_onnx.compare(model, other, data=samples).outputs
    assert tokens.sqnr_db == 200
    assert pooled.sqnr_db < 0


def test_classes_are_not_taken_for_tokens():
    model, samples = tokens_model(0)
    other = with_weights(model, h_w=lambda w: w * (np.arange(8) < 7))
    samples[0]["attention_mask"][0, 3:] = 0
    assert nc_onnx.compare(model, other, data=samples).outputs[1].sqnr_db < 30


def cached_decoder(names):
    """A decoder, and one that gives the same logits from values that are twice as large."""
    model, samples = networks.decoder(cache=True)
    for node in model.graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [name.replace("present", names) for name in tensors]
    for output in model.graph.output:
        output.name = output.name.replace("present", names)
    other = with_weights(model, layer0_value_w=lambda w: w * 2, layer0_out_w=lambda w: w / 2)
    return model, other, samples[::2]


@pytest.mark.parametrize("names", ["present", "next"])
def test_a_decoder_is_judged_by_its_logits(names):
    model, other, samples = cached_decoder(names)
    report = nc_onnx.compare(model, other, data=samples)
    assert [output.is_cache for output in report.outputs] == [False, *[True] * 4]
    assert report.outputs[2].sqnr_db == pytest.approx(0, abs=0.01)
    assert worst_sqnr_db(report) > 100 and not is_inaccurate(report)
    assert "Cache    4 outputs, lowest SQNR 0.0 dB" in str(report)
    assert Report.from_dict(report.to_dict()).outputs == report.outputs
    broken = with_weights(model, table=lambda w: w[::-1])
    assert "output 'logits'" in " ".join(nc_onnx.compare(model, broken, data=samples).warnings)


def test_the_tuner_scores_a_decoder_by_its_logits():
    model, _, samples = cached_decoder("present")
    result = nc_onnx.tune(model, None, "rtn", data=samples, strategy="grid", tolerable_loss=1)
    (found,) = result.report.checks[0].findings
    assert (found.output, found.kind) == ("logits", "tokens")
    assert result.best.loss == pytest.approx(found.figures["loss"].value)


def test_a_cache_is_judged_if_there_is_nothing_else():
    model, other, samples = cached_decoder("present")
    for each in (model, other):
        del each.graph.output[0]
    assert is_inaccurate(nc_onnx.compare(model, other, data=samples))


def test_items_missing_from_a_sequence_are_wrong():
    closeness, item = Closeness(), np.ones(3)
    closeness.update([item, item], [item])
    assert closeness.sqnr_db == pytest.approx(10 * np.log10(2))


def detector(most=4, priors=1):
    model, samples = traps.CASES["nms_post_processing"]()
    limit = next(tensor for tensor in model.graph.initializer if tensor.name == "most")
    limit.CopyFrom(onnx.numpy_helper.from_array(np.array([most], np.int64), "most"))
    return with_weights(model, priors=lambda p: p * priors), samples


@pytest.mark.parametrize(("change", "word"), [({}, "accurate"), ({"priors": -1}, "inaccurate")])
def test_detections_are_matched_and_their_numbers_stated(change, word):
    model, samples = detector()
    report = nc_onnx.compare(model, detector(**change)[0], data=samples)
    assert report.verdict == word and report.checks[0].findings[0].kind == "set"
    assert report.outputs[1].float_length == 4 * len(samples)


def test_a_detector_that_finds_nothing_is_inaccurate():
    model, samples = detector()
    assert is_inaccurate(nc_onnx.compare(model, detector(most=0)[0], data=samples))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, samples = networks.mlp()
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.concatenate([sample["x"] for sample in samples]))
    return tmp_path


def test_both_commands_write_a_report(files):
    assert main(["quantize", "m.onnx", "-o", "q.onnx", "--data=x.npy", "--report=r.html"]) == 0
    assert "Gemm_fc1" in Page((files / "r.html").read_text("utf-8")).texts["code"]
    assert main(["compare", "m.onnx", "q.onnx", "--data=x.npy", "--report=r.json"]) == 0
    assert [entry.own_sqnr_db > 25 for entry in Report.load("r.json").layer_errors] == [True] * 3


@pytest.mark.parametrize("path", [".", "", "m.onnx", "q.onnx", "x.npy"])
@pytest.mark.parametrize("command", ["quantize m.onnx -o q.onnx", "compare m.onnx q.onnx"])
def test_a_bad_report_path_stops_the_command_before_the_work(files, capsys, command, path):
    if command.startswith("compare"):
        onnx.save(onnx.load("m.onnx"), "q.onnx")
    before = {file: file.read_bytes() for file in files.iterdir()}
    assert main([*command.split(), "--data=x.npy", f"--report={path}"]) != 0
    error = capsys.readouterr().err
    assert "overwrite" in error or "no file name" in error
    assert {file: file.read_bytes() for file in files.iterdir()} == before


@pytest.mark.parametrize(
    "command", ["quantize m.onnx -o x.npy", "tune m.onnx -o q.onnx --report m.onnx.data"]
)
def test_no_output_replaces_an_input(files, capsys, command):
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    before = {file: file.read_bytes() for file in files.iterdir()}
    assert main([*command.split(), "--data=x.npy"]) == 1
    assert "overwrite" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in files.iterdir()} == before
