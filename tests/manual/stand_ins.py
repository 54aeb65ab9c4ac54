"""Small models and data under the names that the manual's examples use."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import soundfile
from PIL import Image

from tests.models import applications
from tests.models.applications import build, normal, weight
from tests.models.builder import GraphBuilder, value
from tests.models.writers import writer
from tests.paths import ROOT

SENTENCES = (ROOT / "examples/sentences.txt").read_text(encoding="utf-8")
TRANSCRIBE = f"""
import sys
from pathlib import Path

sys.path.append({str(ROOT)!r})
from tests.models.applications import clips, transcribe

print(transcribe(Path(sys.argv[1]), clips(len(sys.argv[2:])))[0])
"""


def write_classifier():
    """Write `model.onnx`, `samples.npy` and `photos`. Returns the model and its samples."""
    g = GraphBuilder()
    hidden = g.op("Relu", [g.conv("x", "conv1", 3, 16)], "relu1")
    hidden = g.op("Relu", [g.conv(hidden, "conv2", 16, 32)], "relu2")
    pooled = g.op("Flatten", [g.op("GlobalAveragePool", [hidden], "pool")], "flat")
    g.op("Gemm", [pooled, g.const("fc_w", g.matrix(32, 10)), g.const("fc_b", g.normal(10))], "y")
    model = g.model([value("x", ["N", 3, 16, 16])], [value("y", ["N", 10])])
    # Each picture has a colour of its own. Pooling would make plain noise all alike.
    samples = g.normal(16, 3, 16, 16) / 2 + g.normal(16, 3, 1, 1)
    onnx.save(model, "model.onnx")
    np.save("samples.npy", samples)
    Path("photos").mkdir()
    for number, sample in enumerate(samples):
        pixels = np.uint8(np.clip(128 + 50 * sample, 0, 255))
        Image.fromarray(pixels.transpose(1, 2, 0)).save(f"photos/{number}.png")
    return model, samples


def tokenizer():
    # The id 0 is for padding, so an unknown word must get another.
    words = ["[PAD]", "?", *sorted(set(re.findall(r"\w+", SENTENCES)))][:1024]
    vocabulary = {word: number for number, word in enumerate(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    return json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}}).encode()


def sentence_encoder():
    model = build(
        """g (int64[batch, n] input_ids, int64[batch, n] attention_mask,
            int64[batch, n] token_type_ids) => (float[batch, n, 64] last_hidden_state) {
        e = Gather(E, input_ids) h = MatMul(e, A) t = Tanh(h) p = MatMul(t, B)
        last_hidden_state = LayerNormalization(p, G) }""",
        E=normal(0, 1024, 64),
        A=weight(1),
        B=weight(2),
        G=np.ones(64, np.float32),
    )
    return {"onnx/model.onnx": model.SerializeToString(), "tokenizer.json": tokenizer()}


def speech_model():
    model = build(
        """g (float[batch, time] input_values) => (float[batch, 64, frames] logits) {
        u = Unsqueeze(input_values, ONE) c = Conv<strides = [64]>(u, K) logits = Tanh(c) }""",
        ONE=np.int64([1]),
        K=weight(0)[:, None],
    )
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
    return {
        "onnx/model.onnx": model.SerializeToString(),
        "preprocessor_config.json": json.dumps(settings).encode(),
    }


def write_the_others(hub):
    """Publish the repositories on a Hub of our own, and write the folders, clips and text."""
    hub.add("Xenova/all-MiniLM-L6-v2", sentence_encoder())
    hub.add("facebook/wav2vec2-base-960h", speech_model())
    applications.export(Path("whisper"))
    for name in ("clips", "examples", "smollm2"):
        Path(name).mkdir()
    for number in range(8):
        soundfile.write(f"clips/{number}.wav", normal(number, 4000) / 8, 16000)
    Path("examples/sentences.txt").write_text(SENTENCES, encoding="utf-8")
    Path("examples/transcribe.py").write_text(TRANSCRIBE, encoding="utf-8")
    onnx.save(writer(), "smollm2/model.onnx")
    Path("smollm2/tokenizer.json").write_bytes(tokenizer())
