"""Quantize the folders of whisper and t5 with nc_onnx and onnxruntime, and print the figures.

KL is the mean for a token, while float's tokens are fed back through the model's own cache. Speed
is the median over the inputs of float's processor time over the model's for those same steps, on
one thread, the two taking turns.
"""

from __future__ import annotations

import time
from pathlib import Path

import folder_tools
import numpy as np
import scoring
from run import SPEECH, command_line, print_header
from speech_app import FILES, Application, inputs


def size(folder: Path) -> int:
    return sum(scoring.size(folder / file) for file in FILES)


def kl_and_speed(zoo: Path, name: str, folder: Path) -> tuple[float, float]:
    reference, model = Application(name, zoo / name), Application(name, folder)
    divergences, speeds = [], []
    for sample in inputs(zoo, name, "eval"):
        start = time.process_time()
        tokens, float_logits = reference.run(sample)
        middle = time.process_time()
        _, logits = model.run(sample, tokens)
        speeds.append((middle - start) / (time.process_time() - middle))
        want, got = scoring.log_softmax(float_logits), scoring.log_softmax(logits)
        divergences.extend((np.exp(want) * (want - got)).sum(1))
    return float(np.mean(divergences)), float(np.median(speeds))


def main() -> None:
    args = command_line(__doc__)
    names = [name for name in args.models if name in SPEECH]
    if names:
        print_header("KL", "Shrink", "Speed")
    for name in names:
        for recipe, folder, costs in folder_tools.quantized(args, name):
            cells = ["", "", ""]
            if folder:
                kl, speed = kl_and_speed(args.zoo, name, folder)
                error = f"{kl:.4g}" if not args.score or recipe in args.score else ""
                cells = [error, f"{size(args.zoo / name) / size(folder):.2f}", f"{speed:.2f}"]
            print(f"| {name} | {recipe} | {' | '.join(cells + costs)} |", flush=True)


if __name__ == "__main__":
    main()
