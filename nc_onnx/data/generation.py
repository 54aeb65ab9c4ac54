"""Feeds for a decoder: from greedy generation behind its encoder, or for one more token."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._derive import complete
from nc_onnx.data._load import load_samples
from nc_onnx.data._samples import Samples
from nc_onnx.data._stepping import Decoder, DecodingStep, can_use_cache, decoding_steps
from nc_onnx.errors import DataError, NcOnnxError
from nc_onnx.interface.model_files import generation_settings
from nc_onnx.interface.signature import InputRole, Signature
from nc_onnx.interface.wiring import (
    DECODER_INPUT,
    ENCODER_OUTPUT,
    Wiring,
    find_wiring,
    handed_to_decoder,
)
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, Given, Link
from nc_onnx.recording.reading import Recording, identity_of
from nc_onnx.runtime.session import RuntimeOptions, Session
from nc_onnx.runtime.spool import Spool

__all__ = ["Wiring", "decoding_step", "find_wiring", "generate"]

_MOST_SAMPLES = 32
_MOST_TOKENS = 64


def generate(
    folder: Path,
    models: Mapping[str, ir.Model],
    wiring: Wiring,
    samples: Samples,
    options: RuntimeOptions,
) -> Recording:
    """Run an encoder and its decoder greedily, and return the calls as a recording would hold them.

    Args:
        folder: The folder of the models, which also holds the settings for generation.
        models: The float models, by their paths within `folder`.
        wiring: The part that each model plays, from `find_wiring`.
        samples: The encoder's samples.
        options: How to run the models.
    """
    log = _CallLog(options)
    encoder = models[wiring.encoder]
    first = models[wiring.first_step]
    signature = Signature(first)
    search = None
    if signature.tokens is not None:
        places = [folder / place for place in reversed(Path(wiring.encoder).parents)]
        search = _GreedySearch(first, models[wiring.later_steps], generation_settings(places))
    for sample in track(samples.spread(_MOST_SAMPLES), "Generating"):
        log.begin_run()
        handed = handed_to_decoder(sample, log.call(encoder, sample, {}))
        links = {DECODER_INPUT: log.link(len(log.calls) - 1, ENCODER_OUTPUT)}
        if search is not None:
            search.decode(handed, links, log)
        else:
            taken = {name: value for name, value in handed.items() if name in signature.inputs}
            log.call(first, complete(taken, signature), links)
    return Recording("of our own loop", log.calls)


def decoding_step(
    model: ir.Model, prompt: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """Return the feed for one token after a prompt, or None if the model takes no such feed.

    It serves to time a step, so the token is simply the prompt's last one again.

    Args:
        model: A decoder.
        prompt: A full feed of that model.
        outputs: What the model gave for `prompt`, by name.
    """
    if Signature(model).tokens is None:
        return None
    decoder = Decoder(model)
    inputs = decoder.signature.inputs
    if decoder.signature.with_role(InputRole.CACHE) and not can_use_cache(decoder, decoder):
        return None
    # The mask and the positions are left out, to be derived for the new length.
    lasting = {
        name: value
        for name, value in prompt.items()
        if name in inputs and (inputs[name].role is None or inputs[name].describes_encoder)
    }
    token = prompt[decoder.tokens.name][..., -1:]
    steps = decoding_steps(decoder, decoder, lasting, lambda _: outputs, lambda *_: token)
    next(steps)
    given = {**next(steps).offered, decoder.tokens.name: token}
    try:
        return load_samples([given], model, in_memory=True)[0]
    except NcOnnxError:
        return None


class _GreedySearch:
    """Decodes as transformers does without sampling or beams, given its `settings`."""

    def __init__(self, first: ir.Model, later: ir.Model, settings: Mapping[str, Any]) -> None:
        if not isinstance(settings.get("decoder_start_token_id"), int):
            raise DataError(
                "To run the decoder on the encoder's samples, generation_config.json or "
                "config.json must give decoder_start_token_id. Or record your program: "
                "nc-onnx record."
            )
        self._first = Decoder(first)
        self._later = self._first if later is first else Decoder(later)
        self._start_token = settings["decoder_start_token_id"]
        self._end_tokens = settings.get("eos_token_id", ())
        self._forced = _forced_tokens(settings)
        self._length = min(settings.get("max_length", _MOST_TOKENS), _MOST_TOKENS)
        if self._later.window:
            self._length = min(self._length, self._later.window + 1)

    def decode(self, handed: Mapping[str, Any], links: Mapping[str, Link], log: _CallLog) -> None:
        """Decode one batch to its end.

        Args:
            handed: The decoder's inputs that come from the encoder.
            links: The calls that those inputs come from.
            log: Runs the steps and notes them.
        """
        first_call = len(log.calls)

        def run(step: DecodingStep) -> Mapping[str, Any]:
            cache_links = {
                name: log.link(first_call + number, output)
                for name, (number, output) in step.cache_origins.items()
            }
            return log.call(step.decoder.model, step.feed(), {**links, **cache_links})

        start = np.full((len(handed[DECODER_INPUT]), 1), self._start_token)
        prompt = {**handed, self._first.tokens.name: start}
        for step in decoding_steps(self._first, self._later, prompt, run, self._choose):
            have_ended = np.isin(step.tokens[:, 1:], self._end_tokens).any(1)
            if step.tokens.shape[1] >= self._length or have_ended.all():
                break

    def _choose(self, step: DecodingStep, outputs: Mapping[str, Any]) -> np.ndarray:
        chosen: np.ndarray = step.scores(outputs).argmax(-1)
        forced = self._forced.get(step.tokens.shape[1])
        return chosen if forced is None else np.full_like(chosen, forced)


def _forced_tokens(settings: Mapping[str, Any]) -> dict[int, int | None]:
    """Return the tokens that the settings dictate, by position. None leaves one to the model."""
    forced = {
        1: settings.get("forced_bos_token_id"),
        **dict(settings.get("forced_decoder_ids", ())),
    }
    # Whisper's prompt ends with the token that turns time stamps off.
    no_timestamps = settings.get("no_timestamps_token_id")
    if no_timestamps is not None and no_timestamps not in forced.values():
        forced[max(forced) + 1] = no_timestamps
    return forced


class _CallLog:
    """Runs models, and notes the calls as the recorder would."""

    def __init__(self, options: RuntimeOptions) -> None:
        self.calls: list[Call] = []
        self._run = 0
        self._session = functools.cache(lambda model: Session(model, options))
        self._identity = functools.cache(identity_of)
        self._values = Spool(options.in_memory)
        self._places: dict[Link, int] = {}

    def begin_run(self) -> None:
        """Start the calls for another sample."""
        self._run = len(self.calls)

    def link(self, call: int, output: str) -> Link:
        """Return the link to one `output` of the call with the number `call`."""
        return Link(call, self.calls[call].model, output)

    def call(
        self, model: ir.Model, feed: Mapping[str, Any], links: Mapping[str, Link]
    ) -> dict[str, Any]:
        """Run a model and return its outputs by name.

        Args:
            model: The model to run.
            feed: Its full feed.
            links: For the inputs that are earlier outputs, where each comes from.
        """
        identity = self._identity(model)
        inputs = {n: self._stored(value, links.get(n), identity) for n, value in feed.items()}
        reads_own_cache = any(link.model == identity for link in links.values())
        self.calls.append(Call(len(self.calls), self._run, identity, inputs, int(reads_own_cache)))
        session = self._session(model)
        return dict(zip(session.output_names, session.run(feed), strict=True))

    def _stored(self, value: np.ndarray, link: Link | None, identity: str) -> Given:
        """Store an input once. What a model feeds itself is not stored, but computed again."""
        if link is not None and link.model == identity:
            return Given(value.shape, value.nbytes, link)
        values = self._values
        place = len(values) if link is None else self._places.setdefault(link, len(values))
        if place == len(values):
            values.append({"value": value})
        return Given(value.shape, value.nbytes, link, lambda: values[place]["value"])
