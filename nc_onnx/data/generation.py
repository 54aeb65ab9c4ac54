"""Greedy generation with an encoder and its decoder, wired as optimum exports them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._load import load_samples
from nc_onnx.data._samples import Samples
from nc_onnx.errors import DataError, NcOnnxError
from nc_onnx.files import read_document
from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import Role, Signature
from nc_onnx.interface.state import is_cache
from nc_onnx.progress import track
from nc_onnx.recording.calls import Call, Given, Link
from nc_onnx.recording.reading import Recording, identity_of
from nc_onnx.runtime.session import RuntimeOptions, Session
from nc_onnx.runtime.spool import Spool

_ENCODED = "last_hidden_state"
_RECEIVED = "encoder_hidden_states"
_MOST_SAMPLES = 32
_MOST_TOKENS = 64


@dataclass(frozen=True)
class Wiring:
    """The files that play each part."""

    encoder: str
    first_step: str
    later_steps: str
    #: Every file that is fed what an encoder gives.
    decoders: frozenset[str]


def find_wiring(models: Mapping[str, ir.Model]) -> Wiring | None:
    """By the names of inputs and outputs. Of a file's variants, the shortest name wins."""
    inputs = {name: Signature(models[name]) for name in sorted(models, key=len)}
    outputs = {name: set(map(name_of, model.graph.outputs)) for name, model in models.items()}
    cached = [name for name in inputs if inputs[name].with_role(Role.CACHE)]
    readers = [name for name in inputs if _RECEIVED in inputs[name].inputs]
    encoders = [n for n in inputs if _ENCODED in outputs[n] and n not in (*readers, *cached)]
    merged = [name for name in readers if inputs[name].with_role(Role.CACHE_SWITCH)]
    plain = [name for name in readers if name not in cached]
    if not encoders or not (firsts := merged or plain or readers):
        return None
    later = firsts if firsts[0] in cached else cached or firsts
    return Wiring(encoders[0], firsts[0], later[0], frozenset([*readers, *cached]))


def generate(
    folder: Path,
    models: Mapping[str, ir.Model],
    wiring: Wiring,
    samples: Samples,
    options: RuntimeOptions,
) -> Recording:
    """The calls that a program would make for the encoder's `samples`."""
    loop = _Loop(models, options)
    signature = Signature(models[wiring.first_step])
    settings = _settings(folder, wiring.encoder) if signature.tokens else {}
    for sample in track(samples.spread(_MOST_SAMPLES), "Generating"):
        loop.begin_run()
        encoded, link = loop.call(wiring.encoder, sample, {})[_ENCODED]
        feed = {_RECEIVED: encoded}
        links = {_RECEIVED: link}
        if "attention_mask" in sample:
            feed["encoder_attention_mask"] = sample["attention_mask"]
        if signature.tokens:
            _decode(loop, wiring, signature.tokens.name, feed, links, settings)
        else:
            loop.call(wiring.first_step, feed, links)
    return Recording("of our own loop", loop.calls)


def _settings(folder: Path, encoder: str) -> dict[str, Any]:
    """As transformers reads them. The files lie beside the models, or in a folder above."""
    places = reversed(Path(encoder).parents)
    names = (place / file for place in places for file in ("config.json", "generation_config.json"))
    settings: dict[str, Any] = {}
    for name in (name for name in names if (folder / name).is_file()):
        if isinstance(document := read_document(folder / name), dict):
            settings |= {key: value for key, value in document.items() if value is not None}
    if not isinstance(settings.get("decoder_start_token_id"), int):
        raise DataError(
            "To run the decoder on the encoder's samples, generation_config.json or config.json "
            "must give decoder_start_token_id. Or record your program: nc-onnx record."
        )
    return settings


def _forced(settings: Mapping[str, Any]) -> dict[int, int | None]:
    """The tokens that do not come from the model, by position."""
    forced = {
        1: settings.get("forced_bos_token_id"),
        **dict(settings.get("forced_decoder_ids", ())),
    }
    plain = settings.get("no_timestamps_token_id")
    if plain is not None and plain not in forced.values():
        forced[max(forced) + 1] = plain
    return forced


def _decode(
    loop: _Loop,
    wiring: Wiring,
    tokens: str,
    feed: dict[str, Any],
    links: dict[str, Link],
    settings: Mapping[str, Any],
) -> None:
    written = np.full((len(feed[_RECEIVED]), 1), settings["decoder_start_token_id"])
    forced = _forced(settings)
    has_cache = loop.has_cache(wiring.later_steps)
    for position in range(1, min(settings.get("max_length", _MOST_TOKENS), _MOST_TOKENS)):
        feed[tokens] = written[:, -1:] if has_cache else written
        outputs = loop.call(wiring.later_steps if position > 1 else wiring.first_step, feed, links)
        for name, (value, link) in outputs.items():
            past = name.replace("present", "past_key_values", 1)
            # The first step alone computes the cache of cross-attention. Later ones give a dummy.
            if past != name and not (".encoder." in past and past in feed):
                feed[past] = value
                links[past] = link
        logits = outputs.get("logits", next(iter(outputs.values())))[0]
        chosen = logits.reshape(len(written), -1, logits.shape[-1])[:, -1].argmax(-1)
        if forced.get(position) is not None:
            chosen[:] = forced[position]
        written = np.column_stack([written, chosen])
        if np.isin(written[:, 1:], settings.get("eos_token_id", ())).any(1).all():
            break


class _Loop:
    """Runs models, and notes the calls as a recording would."""

    def __init__(self, models: Mapping[str, ir.Model], options: RuntimeOptions) -> None:
        self.calls: list[Call] = []
        self._models = models
        self._run = 0
        self._session = functools.cache(lambda name: Session(models[name], options))
        self._identity = functools.cache(lambda name: identity_of(models[name]))
        self._values = Spool(options.in_memory)
        self._places = dict[Link, int]()

    def begin_run(self) -> None:
        self._run = len(self.calls)

    def has_cache(self, name: str) -> bool:
        return bool(Signature(self._models[name]).with_role(Role.CACHE))

    def call(
        self, name: str, offered: Mapping[str, Any], links: Mapping[str, Link]
    ) -> dict[str, tuple[Any, Link]]:
        """The model takes what it has inputs for. Masks, positions and empty caches are derived."""
        model = self._models[name]
        identity = self._identity(name)
        number = len(self.calls)
        taken = {n: offered[n] for n in map(name_of, model.graph.inputs) if n in offered}
        (feed,) = load_samples([taken], model, in_memory=True)
        inputs = {n: self._given(value, links.get(n), identity) for n, value in feed.items()}
        branch = int(any(link.model == identity for link in links.values()))
        self.calls.append(Call(number, self._run, identity, inputs, branch))
        session = self._session(name)
        outputs = zip(session.output_names, session.run(feed), strict=True)
        return {output: (value, Link(number, identity, output)) for output, value in outputs}

    def _given(self, value: np.ndarray, link: Link | None, identity: str) -> Given:
        if link and link.model == identity:
            return Given(value.shape, value.nbytes, link)
        place = len(self._values)
        if link is None or (place := self._places.setdefault(link, place)) == len(self._values):
            self._values.append({"value": value})
        values = self._values
        return Given(value.shape, value.nbytes, link, lambda: values[place]["value"])


def decoding_step(
    model: ir.Model, prompt: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    """The feed for one more token after `prompt`, which gave `outputs`, if the model takes one."""
    signature = Signature(model)
    if signature.tokens is None:
        return None
    past = [spec.name for spec in signature.with_role(Role.CACHE)]
    present = [outputs[name_of(value)] for value in model.graph.outputs if is_cache(value)]
    if len(past) != len(present):
        return None
    # Masks and positions are left out, to be derived for the new length.
    step = {
        name: value
        for name, value in prompt.items()
        if signature.inputs[name].role is None or name.startswith("encoder_")
    }
    step[signature.tokens.name] = prompt[signature.tokens.name][..., -1:]
    try:
        return load_samples([step | dict(zip(past, present, strict=True))], model, in_memory=True)[
            0
        ]
    except NcOnnxError:
        return None
