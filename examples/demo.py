"""Quantize the sentence encoder all-MiniLM-L6-v2: python examples/demo.py [FOLDER]

The first run downloads 90 MB into the Hugging Face cache. Needs the `hub` extra.
"""

import sys
from pathlib import Path

import nc_onnx

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
sentences = Path(__file__).with_name("sentences.txt")
result = nc_onnx.quantize("hf://Xenova/all-MiniLM-L6-v2", folder / "minilm-int8", data=sentences)
print(result.report)
print(f"Saved {result.path}")
