"""The programs that run a model as its users do: one session, a decoding loop, or genai."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.inputs import Feed

#: Something to time, which can be called again and again.
Work = Callable[[], object]


def session(path: Path, threads: int = 1) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Or this session's idle workers would take a core from the model whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class Program:
    """Runs one ONNX file."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        self.session = session(path, threads)

    def run(self, feed: Feed) -> list[np.ndarray]:
        return self.session.run(None, feed)

    @staticmethod
    def following(feed: Feed, answer: Any) -> Feed:
        """Return the feed with which a model takes the steps that gave float's `answer`."""
        return feed

    def workloads(self, feeds: list[Feed]) -> dict[str, Callable[[], Work]]:
        """Return what prepares each kind of work to time. The first is the model's main one."""
        return {"one input": partial(self.running, feeds[:1])}

    def running(self, feeds: list[Feed]) -> Work:
        return lambda: [self.run(feed) for feed in feeds]


class CachedDecoder(Program):
    """Runs a decoder that optimum exported with its cache."""

    def workloads(self, feeds: list[Feed]) -> dict[str, Callable[[], Work]]:
        return {
            "prompt": partial(self.running, feeds[:1]),
            "decoding": partial(self._decoding, feeds[0]),
        }

    def _decoding(self, prompt: Feed) -> Work:
        logits, *cache = self.run(prompt)
        length = logits.shape[1]
        feed = {
            "input_ids": logits[:, -1:].argmax(-1),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]]),
            **dict(zip((key for key in prompt if key.startswith("past")), cache, strict=True)),
        }
        return self.running([feed])


class EncoderDecoder(Program):
    """Decodes greedily with the folder of whisper or t5."""

    FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")
    MOST_TOKENS = 96
    #: Start, English, transcribe, no timestamps.
    WHISPER_PROMPT = (50258, 50259, 50359, 50363)

    def __init__(self, path: Path, threads: int = 1) -> None:
        self.encoder, self.decoder = (session(path / file, threads) for file in self.FILES)
        config = json.loads((path / "config.json").read_text("utf-8"))
        is_whisper = config["model_type"] == "whisper"
        self.prompt = self.WHISPER_PROMPT if is_whisper else [config["decoder_start_token_id"]]
        self.end = config["eos_token_id"]

    @staticmethod
    def following(feed: Feed, answer: Any) -> Feed:
        return feed | {"forced": answer.argmax(1)}

    def run(self, feed: Feed) -> list[np.ndarray]:
        """Return each step's logits. If the feed has "forced" tokens, those are fed back."""
        forced = feed.get("forced")
        step = self._first_step({key: value for key, value in feed.items() if key != "forced"})
        names = [value.name for value in self.decoder.get_outputs()]
        rows = []
        token = None
        while len(rows) < self.MOST_TOKENS and token != self.end:
            outputs = dict(zip(names, self.decoder.run(None, step), strict=True))
            logits = outputs.pop("logits")[0, -1]
            for key, value in outputs.items():
                # Only the first step writes the cross-attention cache. Later ones give a dummy.
                if ".decoder." in key or not rows:
                    step[key.replace("present", "past_key_values")] = value
            token = logits.argmax() if forced is None else forced[len(rows)]
            rows.append(logits)
            step["input_ids"] = np.array([[token]], np.int64)
            step["use_cache_branch"] = np.array([True])
        return [np.array(rows)]

    def _first_step(self, feed: Feed) -> Feed:
        step = {
            "encoder_hidden_states": self.encoder.run(None, feed)[0],
            "input_ids": np.array([self.prompt], np.int64),
            "use_cache_branch": np.array([False]),
        }
        if "attention_mask" in feed:
            step["encoder_attention_mask"] = feed["attention_mask"]
        for value in self.decoder.get_inputs():
            if value.name.startswith("past_key_values"):
                step[value.name] = np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        return step


class Genai(Program):
    """Runs a folder in onnxruntime-genai."""

    PROMPT = 128
    STEPS = 16

    def __init__(self, path: Path, threads: int = 1) -> None:
        import onnxruntime_genai as og

        config = og.Config(str(path))
        options = {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self.model = og.Model(config)

    def _generator(self, length: int) -> Any:
        import onnxruntime_genai as og

        parameters = og.GeneratorParams(self.model)
        parameters.set_search_options(max_length=length + 1, min_length=length, do_sample=False)
        return og.Generator(self.model, parameters)

    def run(self, feed: Feed) -> list[np.ndarray]:
        """Return the logits over a window's second half, which is what llama-perplexity counts."""
        window = feed["input_ids"][0, :-1].astype(np.int32)
        first = feed["input_ids"].shape[1] // 2
        reader = self._generator(len(window))
        reader.append_tokens(window[: first + 1])
        logits = reader.get_output("logits")[0]
        rows = [logits[-1:]]
        # A model that gives only the last position's logits must read token by token.
        is_stepwise = len(logits) == 1
        rest = window[first + 1 :]
        for tokens in np.split(rest, len(rest) if is_stepwise else 1):
            reader.append_tokens(tokens)
            rows.append(reader.get_output("logits")[0])
        return [np.concatenate(rows)]

    def workloads(self, feeds: list[Feed]) -> dict[str, Callable[[], Work]]:
        prompt = feeds[0]["input_ids"][0, : self.PROMPT].astype(np.int32)
        return {
            "prompt": partial(self._continuing, prompt, 0, 1),
            "decoding": partial(self.decoding, prompt),
        }

    def decoding(self, context: np.ndarray) -> Work:
        return self._continuing(context, len(context) - 1, self.STEPS)

    def _continuing(self, tokens: np.ndarray, known: int, steps: int) -> Work:
        """Return the work of reading the tokens after the first `known`, and writing `steps`."""
        writer = self._generator(len(tokens) + steps)
        writer.append_tokens(tokens)

        def work() -> None:
            writer.rewind_to(known)
            writer.append_tokens(tokens[known:])
            for _ in range(steps):
                writer.generate_next_token()

        return work
