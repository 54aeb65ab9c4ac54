"""Quantize the sentence encoder all-MiniLM-L6-v2: python examples/demo.py [FOLDER]

The first run downloads 90 MB into FOLDER. Needs the `demo` extra.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import nc_onnx

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
model, tokenizer = (
    hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=folder)
    for name in ("onnx/model.onnx", "tokenizer.json")
)
sentences = nc_onnx.TextFile(Path(__file__).with_name("sentences.txt"), tokenizer)
result = nc_onnx.quantize(model, folder / "minilm.int8.onnx", data=sentences)
print(result.report)
print(f"Saved {result.path}")
