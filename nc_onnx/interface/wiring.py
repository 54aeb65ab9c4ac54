"""An encoder and its decoder among a folder's models, under the names that optimum exports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from nc_onnx.graph.values import name_of
from nc_onnx.interface.signature import InputRole, Signature

#: The encoder's output, and the decoder's input that takes it.
ENCODER_OUTPUT = "last_hidden_state"
DECODER_INPUT = "encoder_hidden_states"


@dataclass(frozen=True)
class Wiring:
    """The names of the files that play each part in generation."""

    encoder: str
    first_step: str
    later_steps: str
    #: Every file that is fed what an encoder gives.
    decoders: frozenset[str]


def find_wiring(models: Mapping[str, ir.Model]) -> Wiring | None:
    """Return the encoder and the decoder among some models, or None if there is no such pair.

    Of a file's variants, the one with the shortest name is taken.

    Args:
        models: A folder's models, by the names of their files.
    """
    signatures = {name: Signature(models[name]) for name in sorted(models, key=len)}
    encoders = [name for name in signatures if _is_encoder(models[name], signatures[name])]
    decoders = [name for name in signatures if _needs_only_the_encoder(signatures[name])]
    cached = [name for name in decoders if signatures[name].with_role(InputRole.CACHE)]
    readers = [name for name in decoders if DECODER_INPUT in signatures[name].inputs]
    merged = [name for name in readers if signatures[name].with_role(InputRole.CACHE_SWITCH)]
    uncached = [name for name in readers if name not in cached]
    if not encoders or not readers:
        return None
    first_step = (merged or uncached or readers)[0]
    later_steps = first_step if first_step in cached or not cached else cached[0]
    return Wiring(encoders[0], first_step, later_steps, frozenset([*readers, *cached]))


def handed_to_decoder(sample: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoder's inputs that come from one run of the encoder.

    Args:
        sample: The encoder's feed.
        outputs: The encoder's outputs, by name.
    """
    handed = {DECODER_INPUT: outputs[ENCODER_OUTPUT]}
    if "attention_mask" in sample:
        handed["encoder_attention_mask"] = sample["attention_mask"]
    return handed


def logits_name(decoder: ir.Model) -> str:
    """Return the name of the output of `decoder` that scores the next token."""
    names = [name_of(value) for value in decoder.graph.outputs]
    return "logits" if "logits" in names else names[0]


def _is_encoder(model: ir.Model, signature: Signature) -> bool:
    if DECODER_INPUT in signature.inputs or signature.with_role(InputRole.CACHE):
        return False
    return ENCODER_OUTPUT in map(name_of, model.graph.outputs)


def _needs_only_the_encoder(signature: Signature) -> bool:
    """Return whether the encoder's output and the tokens so far are all that a model needs.

    A diffusion model's denoiser reads a text encoder too, but also needs an image and a time step.
    """
    return all(
        spec is signature.tokens or spec.name == DECODER_INPUT for spec in signature.essential
    )
