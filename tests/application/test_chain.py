"""The verdict on a whole application, and tuning by it."""

import json
import shutil

import numpy as np
import onnx
import pytest

import nc_onnx
from nc_onnx.cli import main
from tests.application.test_folders import contents, db
from tests.models import applications as apps
from tests.models.applications import DECODER, ENCODER, build, clips, normal, session, weight
from tests.models.builder import worst_sqnr_db


@pytest.fixture
def app(tmp_path):
    source = apps.export(tmp_path / "float")
    with nc_onnx.record(tmp_path / "calls"):
        apps.transcribe(source, clips())
    return source, tmp_path / "calls", tmp_path / "out"


def real_db(source, out):
    tokens, want, _ = apps.transcribe(source, clips())
    return db(want, apps.transcribe(out, clips(), forced=tokens)[1])


@pytest.mark.parametrize("recorded", [True, False])
def test_the_figure_is_that_of_the_program_run_on_the_quantized_folder(app, recorded):
    source, calls, out = app
    report = nc_onnx.quantize(source, out, data=calls if recorded else list(clips())).report
    (logits,) = report.outputs
    assert (logits.name, report.samples) == (f"{DECODER}: logits", 12 * 7)
    assert logits.sqnr_db == pytest.approx(real_db(source, out), abs=0.05)
    assert report.speedup > 0 and "as a chain" in report.reason
    assert not any("branch" in text for text in report.parts[DECODER].warnings)


def test_a_sound_decoder_behind_a_broken_encoder_is_inaccurate(app):
    source, calls, out = app
    nc_onnx.quantize(source, out, data=calls)
    onnx.save(apps.encoder(seed=7), out / ENCODER)
    report = nc_onnx.compare(source, out, data=calls)
    assert worst_sqnr_db(report.parts[DECODER]) > 25 > 10 > worst_sqnr_db(report)
    assert report.verdict == "inaccurate" and DECODER in report.reason


def test_error_that_the_next_model_ignores_does_not_count(tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    text = "g (float[b, 64] {0}) => (float[b, 64] {1}) {{ {1} = MatMul({0}, W) }}"
    first, second = weight(0), weight(1)
    second[32:] = 0
    for folder in (source, out):
        folder.mkdir()
        onnx.save(build(text.format("x", "h"), W=first), folder / "a.onnx")
        onnx.save(build(text.format("h", "y"), W=second), folder / "b.onnx")
        first[:, 32:] = 0
    with nc_onnx.record(tmp_path / "calls"):
        a, b = session(source / "a.onnx"), session(source / "b.onnx")
        for x in normal(2, 16, 1, 64):
            b.run(None, {"h": a.run(None, {"x": x})[0]})
    report = nc_onnx.compare(source, out, data=tmp_path / "calls")
    assert (report.parts["a.onnx"].verdict, report.verdict) == ("inaccurate", "accurate")


@pytest.mark.parametrize("as_folder", [True, False])
def test_a_recorded_stream_is_judged_with_its_own_state(tmp_path, as_folder):
    (source := tmp_path / "float").mkdir()
    onnx.save(apps.stream_model(), source / "vad.onnx")
    with nc_onnx.record(tmp_path / "calls"):
        want = apps.run_stream(source / "vad.onnx")[1]
    result = nc_onnx.quantize(source if as_folder else source / "vad.onnx", data=tmp_path / "calls")
    got = apps.run_stream((result.parts["vad.onnx"] if as_folder else result).model)[1]
    # A file's figure comes from the 12 steps that were held out.
    assert worst_sqnr_db(result.report) == pytest.approx(db(want, got), abs=1 if as_folder else 2)


def test_a_file_that_the_program_never_ran_is_named_and_has_no_say(app):
    source, calls, out = app
    onnx.save(apps.encoder(seed=3), source / "spare.onnx")
    report = nc_onnx.quantize(source, out, "gptq", data=calls).report
    assert any("spare.onnx got no samples" in w and "other weights" in w for w in report.warnings)
    assert "as a chain" in report.reason and report.parts["spare.onnx"].shrink > 2
    for name in (ENCODER, DECODER):
        (source / name).unlink()
    with pytest.raises(nc_onnx.DataError, match=r"no call of the folder's.*other weights"):
        nc_onnx.quantize(source, data=calls)


def test_one_clip_is_too_little_for_a_verdict(app):
    source, _, out = app
    shutil.copytree(source, out)
    with nc_onnx.record(calls := out.with_name("one")):
        apps.transcribe(source, clips(1), steps=300)
    report = nc_onnx.compare(source, out, data=calls)
    assert report.verdict == "unverified" and f"for {ENCODER}, only 1 of them" in report.reason


def test_a_cache_that_the_program_alters_is_named_as_unmeasured(app, monkeypatch):
    source, _, out = app
    runners = session(source / ENCODER), session(source / DECODER)
    feeds = apps.transcribe(source, clips())[2]
    with nc_onnx.record(calls := out.with_name("altered")):
        for clip, feed in zip(clips(), feeds[3::6], strict=True):
            hidden = runners[0].run(None, {"input_features": clip})[0]
            runners[1].run(None, {**feed, "encoder_hidden_states": hidden})
    report = nc_onnx.quantize(source, data=calls).report
    assert any("looks like state" in text for text in report.warnings)


def test_our_loop_follows_the_folder_s_generation_settings(app):
    source, _, _ = app
    settings = {"forced_decoder_ids": [[1, None], [2, 47]], "eos_token_id": [47]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    assert nc_onnx.quantize(source, data=list(clips())).report.samples <= 12 * 3
    (source / "config.json").unlink()
    with pytest.raises(nc_onnx.DataError, match="decoder_start_token_id"):
        nc_onnx.quantize(source, data=list(clips()))


def test_tune_meets_a_goal_on_the_chain_and_its_recipe_gives_the_folder_again(app, capsys):
    source, calls, out = app
    widths = nc_onnx.RTNConfig(weight_bits=[2, 8])
    result = nc_onnx.tune(source, out, widths, data=calls, strategy="grid")
    assert result.goal_met and result.report.goal_met and len(result.trials) == 4
    assert real_db(source, out) > 30
    again = out.with_name("again")
    command = ["quantize", source, "-o", again, "--data", calls, "--config", result.recipe_path]
    assert main(list(map(str, command))) == 0
    assert contents(again) == contents(out)
    stored = json.loads(result.recipe_path.read_text())
    assert stored == {"version": 1, **result.report.recipe}
    result.recipe_path.write_text(json.dumps(result.report.recipe))  # It may have no version.
    assert main(list(map(str, command))) == 0 and contents(again) == contents(out)
    result.recipe_path.write_text(json.dumps({**stored, "version": 2}))
    assert main(list(map(str, command))) == 1 and "Upgrade nc-onnx" in capsys.readouterr().err


def test_tune_gives_an_evaluation_the_whole_folder(app):
    source, _, out = app
    tokens, want, _ = apps.transcribe(source, clips())

    def score(folder):
        got = apps.transcribe(type(source)(folder), clips(), forced=tokens)[1]
        return 1 - np.square(want - got).sum() / np.square(want).sum()

    widths = nc_onnx.RTNConfig(weight_bits=[2, 4, 8])
    result = nc_onnx.tune(source, out, widths, eval_fn=score, strategy="grid", tolerable_loss=0.002)
    assert result.goal_met and result.baseline == 1
    assert result.best.score == pytest.approx(score(out)) and 0.998 < score(out) < 1
    assert not nc_onnx.tune(source, out, widths, eval_fn=score, max_bytes=1000).goal_met
