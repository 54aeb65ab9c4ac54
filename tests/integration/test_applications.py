"""Real applications: optimum's encoder-decoder models, and silero-vad. Speech is espeak-ng's."""

import difflib
import os
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import torch
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from scipy.io import wavfile
from scipy.signal import resample_poly
from silero_vad.utils_vad import OnnxWrapper
from transformers import AutoTokenizer

import nc_onnx
from tests.models.builder import worst_sqnr_db
from tests.paths import ROOT

ZOO = Path(os.environ.get("ZOO", ROOT / "build/zoo"))
SENTENCES = (ROOT / "examples/sentences.txt").read_text(encoding="utf-8").splitlines()


def exported(name, model, task):
    if not (ZOO / name / "decoder_model_merged.onnx").exists():
        main_export(model, ZOO / name, task=f"{task}-with-past", do_validation=False)
    return ZOO / name


def likeness(want, got):
    return difflib.SequenceMatcher(None, want.split(), got.split(), autojunk=False).ratio()


@pytest.fixture
def clips(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    files = [tmp_path / f"{number}.wav" for number in range(8)]
    for file, sentence in zip(files, SENTENCES, strict=False):
        subprocess.run(["espeak-ng", "-s150", "-w", file, sentence], check=True)
    return files


def test_the_example_transcribes_with_the_quantized_whisper(clips, tmp_path):
    def output(*command):
        return subprocess.run([sys.executable, *command], check=True, stdout=-1, text=True).stdout

    source = exported("whisper", "openai/whisper-tiny", "automatic-speech-recognition")
    program, calls, out = ROOT / "examples/transcribe.py", tmp_path / "calls", tmp_path / "out"
    want = output("-m", "nc_onnx", "record", "-o", calls, sys.executable, program, source, *clips)
    summary = output("-m", "nc_onnx", "quantize", source, "-o", out, "--data", calls)
    assert "as a chain, in 8 runs" in summary and "looks like state" not in summary
    assert sorted(os.listdir(out)) == sorted(os.listdir(source))
    assert likeness(want, output(program, out, *clips)) > 0.85


@pytest.mark.parametrize("recorded", [True, False])
def test_optimum_translates_with_the_quantized_t5(tmp_path, recorded):
    source = exported("t5", "google-t5/t5-small", "text2text-generation")
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompts = [f"translate English to German: {text}" for text in SENTENCES[:8]]

    def translate(folder):
        # The recorded run goes through IO binding, with torch's buffers.
        model = ORTModelForSeq2SeqLM.from_pretrained(folder, use_io_binding=recorded)
        inputs = (tokenizer(prompt, return_tensors="pt") for prompt in prompts)
        tokens = (model.generate(**each, max_new_tokens=24)[0] for each in inputs)
        return " ".join(tokenizer.batch_decode(list(tokens), skip_special_tokens=True))

    with nc_onnx.record(tmp_path / "calls"):
        want = translate(source)
    samples = [dict(tokenizer(prompt, return_tensors="np")) for prompt in prompts]
    data = tmp_path / "calls" if recorded else samples
    report = nc_onnx.quantize(source, tmp_path / "out", data=data).report
    assert "as a chain, in 8 runs" in report.reason and report.shrink > 3.5
    assert not any("looks like state" in text for text in report.warnings)
    assert likeness(want, translate(tmp_path / "out")) > 0.9


def test_silero_vad_is_judged_as_a_stream(clips, tmp_path):
    silence = np.random.default_rng(0).normal(0, 1e-3, 8000)
    spoken = (wavfile.read(clip) for clip in clips[:3])
    parts = [
        part for rate, x in spoken for part in (silence, resample_poly(x / 32768, 16000, rate))
    ]
    audio = torch.from_numpy(np.concatenate(parts)[: 500 * 512]).float()

    def speech(path):
        return OnnxWrapper(str(path)).audio_forward(audio, 16000).numpy().ravel()

    source = resources.files("silero_vad.data") / "silero_vad.onnx"
    with nc_onnx.record(tmp_path / "calls"):
        want = speech(source)
    options = {"data": tmp_path / "calls", "output_kinds": {"stateN": "state"}}
    report = nc_onnx.quantize(source, tmp_path / "vad.onnx", **options).report
    got = speech(tmp_path / "vad.onnx")
    real = 10 * np.log10((want**2).sum() / ((want - got) ** 2).sum())
    print(report, f"The wrapper's own stream has {real:.1f} dB.", sep="\n")
    assert [output.is_cache for output in report.outputs] == [False, True]
    assert worst_sqnr_db(report) == pytest.approx(real, abs=3)
    assert not any("looks like state" in text for text in report.warnings)
