"""The loop that steps a decoder token by token, and hands its cache from each step to the next."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._derive import complete
from nc_onnx.interface.caches import cache_sources
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.interface.wiring import logits_name


class Decoder:
    """A model that scores the next token. Its signature must have an input for `tokens`."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.signature = Signature(model)
        assert self.signature.tokens is not None
        self.tokens = self.signature.tokens
        self.logits_name = logits_name(model)
        #: The number of tokens that it takes at once, if that is fixed and more than one.
        self.window = self.tokens.fixed(-1) if self.tokens.fixed(-1) != 1 else None


@dataclass(frozen=True)
class DecodingStep:
    """One run of a decoder, before it is made."""

    decoder: Decoder
    #: It counts from 0.
    number: int
    #: All the tokens so far, as [batch, length].
    tokens: np.ndarray
    #: The values that the step is offered besides its tokens: an encoder's output, and the cache.
    offered: Mapping[str, Any]
    #: For each cache input, the number of the step that gave its value, and that step's output.
    cache_origins: Mapping[str, tuple[int, str]]

    def given(self) -> dict[str, Any]:
        """Return the step's inputs, apart from those that can be derived."""
        decoder = self.decoder
        ids = self.tokens[..., -1:] if self.cache_origins else self.tokens
        if decoder.window and ids.shape[-1] < decoder.window:
            filler = np.zeros((*ids.shape[:-1], decoder.window - ids.shape[-1]), ids.dtype)
            ids = np.concatenate([ids, filler], -1)
        inputs = decoder.signature.inputs
        values = {**self.offered, decoder.tokens.name: ids}
        return {n: np.asarray(value, inputs[n].dtype) for n, value in values.items() if n in inputs}

    def feed(self) -> dict[str, Any]:
        """Return the step's full feed, with its mask, its positions and any empty cache."""
        return complete(self.given(), self.decoder.signature)

    def scores(self, outputs: Mapping[str, Any]) -> np.ndarray:
        """Return the logits of the next token as [batch, vocabulary], from the step's `outputs`."""
        logits: np.ndarray = outputs[self.decoder.logits_name]
        logits = logits.reshape(len(self.tokens), -1, logits.shape[-1])
        last = self.tokens.shape[-1] - 1
        return logits[:, min(last, logits.shape[1] - 1)]


def decoding_steps(
    first: Decoder,
    later: Decoder,
    prompt: Mapping[str, Any],
    run: Callable[[DecodingStep], Mapping[str, Any]],
    choose: Callable[[DecodingStep, Mapping[str, Any]], np.ndarray],
) -> Iterator[DecodingStep]:
    """Yield the steps of decoding without end. Each step runs only when the next one is asked for.

    A decoder that has no cache is given all the tokens in each step.

    Args:
        first: The model of the first step.
        later: The model of all the other steps. It may be `first`.
        prompt: The first tokens, and the inputs that all steps share, such as an encoder's output.
        run: Runs a step, and returns its outputs by name.
        choose: Returns the next token of each sample, given a step and its outputs.
    """
    sources_after = functools.cache(lambda decoder: _cache_sources(later, decoder))
    offered = dict(prompt)
    step = DecodingStep(first, 0, offered.pop(first.tokens.name), offered, {})
    for number in itertools.count(1):
        yield step
        outputs = run(step)
        offered = dict(step.offered)
        origins = dict(step.cache_origins)
        for name, output in sources_after(step.decoder).items():
            # The first step alone computes the cache of cross-attention. Later ones give a dummy.
            is_final = later.signature.inputs[name].describes_encoder
            if not (is_final and np.size(offered.get(name, ()))):
                offered[name] = outputs[output]
                origins[name] = step.number, output
        chosen = choose(step, outputs).reshape(*step.tokens.shape[:-1], 1)
        tokens = np.concatenate([step.tokens, chosen], -1)
        step = DecodingStep(later, number, tokens, offered, origins)


def can_use_cache(reader: Decoder, writer: Decoder) -> bool:
    """Return whether `reader` can take one token at a time, after a step that `writer` ran."""
    return bool(_cache_sources(reader, writer))


def _cache_sources(reader: Decoder, writer: Decoder) -> dict[str, str]:
    """Return the output that feeds each cache input, or nothing if a growing one has none."""
    sources = cache_sources(reader.model, writer.model)
    caches = reader.signature.with_role(InputRole.CACHE)
    is_complete = all(spec.name in sources or spec.describes_encoder for spec in caches)
    return sources if is_complete and not reader.window else {}
