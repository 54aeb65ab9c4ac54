"""The program that uses whisper's or t5's folder: greedy decoding with a cache."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scoring
from scoring import Feed

FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")
MOST_TOKENS = 96
# Whisper's prompt says: start, English, transcribe, no timestamps.
PROMPTS = {"whisper": [50258, 50259, 50359, 50363], "t5": [0]}
ENDS = {"whisper": 50257, "t5": 1}


def inputs(zoo: Path, name: str, part: str) -> list[Feed]:
    """The encoder's inputs, for part "calib" or "eval"."""
    rows = [row[None] for row in np.load(zoo / f"{name}.{part}.npz").values()]
    if name == "whisper":
        return [{"input_features": row} for row in rows]
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]


class Application:
    def __init__(self, name: str, folder: Path) -> None:
        self.encoder, self.decoder = (scoring.session(folder / file, 1) for file in FILES)
        self.prompt, self.end = PROMPTS[name], ENDS[name]

    def run(self, sample: Feed, forced: list[int] | None = None) -> tuple[list[int], np.ndarray]:
        """The tokens, and each step's logits. With `forced`, those tokens are fed back."""
        feed = self._first_feed(sample)
        names = [value.name for value in self.decoder.get_outputs()]
        tokens: list[int] = []
        rows = []
        while len(tokens) < MOST_TOKENS and self.end not in tokens:
            outputs = dict(zip(names, self.decoder.run(None, feed), strict=True))
            rows.append(outputs.pop("logits")[0, -1])
            for key, value in outputs.items():
                # Only the first step writes the cross-attention cache. Later ones give a dummy.
                if ".decoder." in key or not tokens:
                    feed[key.replace("present", "past_key_values")] = value
            tokens.append(forced[len(tokens)] if forced else int(rows[-1].argmax()))
            feed["input_ids"] = np.array([tokens[-1:]], np.int64)
            feed["use_cache_branch"] = np.array([True])
        return tokens, np.array(rows)

    def _first_feed(self, sample: Feed) -> Feed:
        feed = {
            "encoder_hidden_states": self.encoder.run(None, sample)[0],
            "input_ids": np.array([self.prompt], np.int64),
            "use_cache_branch": np.array([False]),
        }
        if "attention_mask" in sample:
            feed["encoder_attention_mask"] = sample["attention_mask"]
        for value in self.decoder.get_inputs():
            if value.name.startswith("past_key_values"):
                feed[value.name] = np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        return feed
