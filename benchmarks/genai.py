"""Quantize SmolLM2's folder for onnxruntime-genai, and print its figures in that runtime.

KL and perplexity count the second half of each window, as llama-perplexity does. Speeds are over
the float model's: medians of rounds in which the two take turns, in processor time on one thread.
"""

from __future__ import annotations

import json
import time
from pathlib import Path

import folder_tools
import numpy as np
import onnxruntime_genai as og
import scoring
from run import GENAI, command_line, print_header

WEIGHTS = 134_515_008  # the tied table counts once
WINDOWS, PROMPT, STEPS, ROUNDS = 8, 128, 16, 5


def load(folder: Path) -> og.Model:
    config, options = og.Config(str(folder)), {"intra_op_num_threads": 1}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def generator(model: og.Model, length: int) -> og.Generator:
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=length + 1, min_length=length, do_sample=False)
    return og.Generator(model, parameters)


def log_probabilities(model: og.Model, window: np.ndarray) -> np.ndarray:
    """What the model expects after each token of the window's second half but the last."""
    reader = generator(model, len(window))
    reader.append_tokens(window)
    return scoring.log_softmax(reader.get_output("logits")[0, len(window) // 2 : -1])


def errors(model: og.Model, windows: np.ndarray, expected: list[np.ndarray]) -> list[str]:
    """The cells for KL from float, and for the rise in perplexity."""
    rows = []
    for window, want in zip(windows, expected, strict=True):
        gap = want - log_probabilities(model, window)
        added_loss = gap[np.arange(len(gap)), window[-len(gap) :]]
        rows.append([(np.exp(want) * gap).sum(1), added_loss])
    kl, loss = np.mean(rows, (0, 2), np.float64)
    return [f"{kl:.4g}", f"{np.expm1(loss):+.1%}"]


def seconds(model: og.Model, prompt: np.ndarray) -> np.ndarray:
    """Of decoding, and of reading the prompt before it."""
    writer, start = generator(model, len(prompt) + STEPS + 1), time.process_time()
    writer.append_tokens(prompt)
    writer.generate_next_token()  # only picks from the prompt's logits
    read = time.process_time()
    for _ in range(STEPS):
        writer.generate_next_token()
    return np.array([time.process_time() - read, read - start])


def speeds(reference: og.Model, model: og.Model, prompt: np.ndarray) -> list[str]:
    ratios = [seconds(reference, prompt) / seconds(model, prompt) for _ in range(ROUNDS)]
    return [f"{ratio:.2f}" for ratio in np.median(ratios, 0)]


def main() -> None:
    args = command_line(__doc__)
    if GENAI not in args.models:
        return
    windows = np.load(args.data / "wikitext2" / "eval.npz")["ids"][:WINDOWS].astype(np.int32)
    reference = load(folder_tools.float_folder(args.zoo, GENAI))
    expected = [log_probabilities(reference, window) for window in windows]
    print_header("Bits a weight", "KL", "Perplexity", "Decoding", "Prompts")
    for recipe, folder, costs in folder_tools.quantized(args, GENAI):
        cells = [""] * 5
        if folder:
            model, scored = load(folder), not args.score or recipe in args.score
            cells = [
                f"{8 * scoring.size(folder / 'model.onnx') / WEIGHTS:.2f}",
                *(errors(model, windows, expected) if scored else ["", ""]),
                *speeds(reference, model, windows[0, :PROMPT]),
            ]
        print(f"| {GENAI} | {recipe} | {' | '.join(cells + costs)} |", flush=True)


if __name__ == "__main__":
    main()
