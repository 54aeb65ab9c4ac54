"""Models from the real Hub are quantized, and their results load unchanged in each loader."""

import difflib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
import pytest
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import nc_onnx
from nc_onnx.hub import fetch
from tests.paths import ROOT

TEXT = ROOT / "examples/sentences.txt"
MINILM = "hf://Xenova/all-MiniLM-L6-v2"
# These are none of the samples. They differ in length, so a batch of them is padded.
SENTENCES = [
    "Snow closed the pass.",
    "My neighbour repairs old radios in his garage on most weekends.",
    "Which train leaves for the coast after nine?",
    "The bank raised its rates for the third time this year, and house prices fell.",
]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def least_cosine(want, got):
    want, got = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in map(np.array, (want, got)))
    return (want * got).sum(-1).min()


def embedded_by_optimum(folder):
    inputs = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="np")
    states = ORTModelForFeatureExtraction.from_pretrained(folder)(**inputs).last_hidden_state
    return (states * inputs["attention_mask"][..., None]).sum(1)


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """The result of the manual's command, and what that printed."""
    out = tmp_path_factory.mktemp("minilm") / "minilm-int8"
    done = run(sys.executable, "-m", "nc_onnx", "quantize", MINILM, "-o", out, "--data", TEXT)
    return out, done


@pytest.fixture(scope="module")
def float_embeddings():
    return embedded_by_optimum(fetch(MINILM).folder)


@pytest.fixture(scope="module")
def embedded_by_js():
    if not shutil.which("npm"):
        pytest.skip("needs Node.js and npm")
    packages = Path(os.environ.get("JS_PACKAGES", ROOT / "build/js"))
    if not (packages / "node_modules").exists():
        # The one script that this skips would download onnxruntime's libraries for CUDA.
        run(
            "npm",
            "install",
            "--ignore-scripts",
            "--prefix",
            packages,
            "@huggingface/transformers@4",
        )

    def embedded(folder, device, dtype="-"):
        program = Path(__file__).with_name("transformers.mjs")
        # Optimising all of the WebAssembly runtime would take far longer than running it once.
        done = run("node", "--liftoff-only", program, packages, folder, device, dtype, *SENTENCES)
        return json.loads(done.stdout.splitlines()[-1])

    return embedded


def test_the_manuals_command_is_accurate_and_warns_of_nothing(minilm):
    _, done = minilm
    assert done.stdout.startswith("Verdict  accurate")
    assert "Warning" not in done.stdout and done.stderr == ""


def test_optimum_loads_an_encoder(minilm, float_embeddings):
    assert 0.995 < least_cosine(float_embeddings, embedded_by_optimum(minilm[0])) < 0.99999


@pytest.mark.parametrize(("device", "dtype"), [("cpu", "-"), ("cpu", "q8"), ("wasm", "-")])
def test_transformers_js_loads_an_encoder(minilm, float_embeddings, embedded_by_js, device, dtype):
    got = embedded_by_js(minilm[0], device, dtype)
    assert 0.995 < least_cosine(float_embeddings, got) < 0.99999


def test_transformers_js_fetches_external_data_in_chunks(
    float_embeddings, embedded_by_js, tmp_path, monkeypatch
):
    monkeypatch.setattr("nc_onnx.run.result.CHUNK_BYTES", 15_000_000)
    nc_onnx.quantize(MINILM, tmp_path / "out", target="web", external_data=True)
    assert (tmp_path / "out/onnx/model_quantized.onnx_data_1").exists()
    assert least_cosine(float_embeddings, embedded_by_js(tmp_path / "out", "wasm")) > 0.98


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The result for a new export, which takes more rewrites, and torch's own embeddings."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    out = tmp_path_factory.mktemp("exported") / "out"
    assert nc_onnx.quantize(f"hf://{name}", out, data=TEXT).report.verdict == "accurate"
    return out, SentenceTransformer(name).encode(SENTENCES)


@pytest.mark.parametrize("device", ["cpu", "wasm"])
def test_transformers_js_loads_an_export(exported, embedded_by_js, device):
    out, want = exported
    assert 0.995 < least_cosine(want, embedded_by_js(out, device)) < 0.99999


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_sentence_transformers_loads_an_export(exported, use_io_binding):
    out, want = exported
    options = {"use_io_binding": use_io_binding}
    # The folder has no checkpoint, so the loader cannot fall back on an export of its own.
    got = SentenceTransformer(str(out), backend="onnx", model_kwargs=options).encode(SENTENCES)
    assert 0.995 < least_cosine(want, got) < 0.99999
    assert np.linalg.norm(got, axis=1) == pytest.approx(1, abs=1e-4)  # Its last module acted.


def test_optimum_generates_with_an_exported_encoder_and_decoder(tmp_path):
    def translated(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompts = [f"translate English to German: {text}" for text in SENTENCES]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        tokens = ORTModelForSeq2SeqLM.from_pretrained(folder).generate(**inputs, max_new_tokens=24)
        return " ".join(tokenizer.batch_decode(tokens, skip_special_tokens=True)).split()

    address = "hf://google-t5/t5-small"
    result = nc_onnx.quantize(address, tmp_path / "out")
    assert sorted(result.parts) == ["onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"]
    want, got = translated(fetch(address).folder), translated(tmp_path / "out")
    assert difflib.SequenceMatcher(None, want, got).ratio() > 0.8 and len(want) > 20


def test_a_model_of_timm_is_exported():
    pytest.importorskip("timm")
    report = nc_onnx.quantize("hf://timm/resnet18.a1_in1k", config="rtn").report
    assert list(report.parts) == ["onnx/model.onnx"] and report.shrink > 3.5


def test_onnxruntime_genai_loads_a_decoder(tmp_path):
    def log_probabilities(folder):
        """Of the next token, after a prompt and after each further token through the cache."""
        model = og.Model(str(folder))
        tokens = og.Tokenizer(model).encode(" ".join(SENTENCES))
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=len(tokens) + 1)
        generator = og.Generator(model, parameters)
        logits = []
        for part in np.split(tokens, range(len(tokens) - 16, len(tokens))):
            generator.append_tokens(part)
            logits.append(generator.get_output("logits")[0, -1].astype(np.float64))
        return np.array(logits) - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    # `make integration` has the model builder make this folder first.
    source = Path(os.environ.get("ZOO", ROOT / "build/zoo"), "genai-fp32")
    out = tmp_path / "out"
    config = nc_onnx.RTNConfig(weight_bits=8, weight_group_size=64)
    report = nc_onnx.quantize(source, out, config).report
    assert sorted(os.listdir(out)) == sorted(os.listdir(source)) and report.shrink > 3
    want, got = log_probabilities(source), log_probabilities(out)
    assert 0 < (np.exp(want) * (want - got)).sum(-1).mean() < 0.02
