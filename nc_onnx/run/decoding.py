"""The further checks of a decoder that has an int8 cache, or scores only its last position."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from nc_onnx.data import Samples
from nc_onnx.errors import ModelError
from nc_onnx.fitting.integer_cache import integer_caches
from nc_onnx.measure.doubts import Doubt
from nc_onnx.measure.judge import Judge
from nc_onnx.measure.verdict import Verdict
from nc_onnx.runtime.session import Session

AFTER_A_PROMPT = "after a prompt"
TOKEN_BY_TOKEN = "token by token"
LONG_CONTEXT = "in a long context"
# One token says far less of a model than a sample's worth of them does.
_FEWEST_SINGLE_TOKENS = 64


def decoding_checks(judge: Judge, session: Session, model: ir.Model) -> dict[str, Verdict]:
    """Return the verdicts on what the judge's first one can miss, by the name of their group.

    Args:
        judge: It has just judged `session`.
        session: The quantized model, with the float one's inputs and outputs.
        model: The quantized model as it is saved.
    """
    last = judge.last_tokens
    if last is None:
        return {}
    if last.found_fewer:
        # Among many steps, a wrong answer to the prompt itself would hardly show.
        return {AFTER_A_PROMPT: judge.verdict(session, steps=1)} if last.has_stepped else {}
    if not integer_caches(model) or not last.steps:
        return {}
    # On some providers a prompt reads its own keys and values before they are rounded.
    verdict = judge.verdict(session, steps=last.steps)
    return {TOKEN_BY_TOKEN: verdict} if last.has_stepped else {}


def long_context_check(
    judge: Judge, reference: ir.Model, floats: Session | None, session: Session
) -> Verdict | None:
    """Return the verdict on the samples joined into one long text, if they are shorter.

    An int8 cache is for long contexts, where keys turn further than in any short sample. Scales
    that suit the samples may clip them there.

    Args:
        judge: It has the samples, and has just judged `session` on them.
        reference: The float model.
        floats: Its session, unless it is too large to open.
        session: The quantized model, with the float one's inputs and outputs.
    """
    last = judge.last_tokens
    if last is None or not last.has_stepped:  # The samples are more than plain text.
        return None
    for feed in last.long_texts(judge.samples):
        try:
            own = Judge(reference, Samples([feed]), judge.runtime, judge.criteria, session=floats)
        except ModelError:  # The model has fewer positions.
            continue
        return own.verdict(session)
    return None


def decoding_doubts(judge: Judge, samples: int) -> Iterator[Doubt]:
    """Yield a doubt if each of only a few `samples` gave just one token to compare."""
    last = judge.last_tokens
    if last and last.found_fewer and not last.has_stepped and samples < _FEWEST_SINGLE_TOKENS:
        yield Doubt(
            f"only {samples} tokens could be compared, one for each sample, and it takes "
            f"{_FEWEST_SINGLE_TOKENS} to tell"
        )


def decoding_notes(judge: Judge) -> Iterator[str]:
    """Yield a sentence for the report if the model scores fewer positions than the float one."""
    last = judge.last_tokens
    if last and last.found_fewer:
        how = f", on up to {last.steps} last tokens of each sample" * last.has_stepped
        yield (
            "It gives logits for the last position only, so it cannot score a text. It was "
            f"verified as it generates{how}."
        )
