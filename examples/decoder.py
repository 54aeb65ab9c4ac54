"""Quantize a decoder to 4 bits and let it write: python examples/decoder.py MODEL TOKENIZER

MODEL takes position ids and a key/value cache, as export_decoder.py and Optimum write them.
Calibration is given token ids alone; nc_onnx derives the other inputs. Needs the `text` extra.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import nc_onnx
from nc_onnx import GPTQConfig

PROMPT = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
WINDOW = 128


def generate(path: Path, prompt: list[int], count: int = 40) -> list[int]:
    """Greedy decoding, one token a run."""
    session = onnxruntime.InferenceSession(path)
    caches = [value for value in session.get_inputs() if value.name.startswith("past")]
    past = [np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in caches]
    tokens, fed = list(prompt), 0
    for _ in range(count):
        feed = {
            "input_ids": np.array([tokens[fed:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(fed, len(tokens))[None],
            **{value.name: array for value, array in zip(caches, past, strict=True)},
        }
        logits, *past = session.run(None, feed)
        fed = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


model, tokenizer = Path(sys.argv[1]), Tokenizer.from_file(sys.argv[2])
if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
    tokenizer = tokenizer.compile()
text = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").replace("\n", " ")
ids = tokenizer.encode(text).ids
windows = np.reshape(ids[: len(ids) // WINDOW * WINDOW], (-1, WINDOW))

output = model.with_suffix(".int4.onnx")
result = nc_onnx.quantize(model, output, GPTQConfig(weight_bits=4, weight_sym=False), data=windows)
print(result.report)
for path in (model, output):
    print(f"\n{path.name}: {tokenizer.decode(generate(path, tokenizer.encode(PROMPT).ids))}")
