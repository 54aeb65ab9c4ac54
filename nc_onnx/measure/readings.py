"""The ways in which an output can be read. A model is accurate only if it is so in all of them.

A kind that the user states, or that the model's makers declare, is the only reading. Otherwise the
first rule that recognises the output gives the likeliest one, and `_rivals` adds each other one
that the graph and the values allow. An output's name is no evidence.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.values import name_of
from nc_onnx.measure.declarations import Declaration
from nc_onnx.measure.origins import head_widths, may_be_a_code
from nc_onnx.measure.rules import BUILT_IN, Output, OutputRule, output_rules, rule_for
from nc_onnx.measure.rules.audio import is_waveform
from nc_onnx.measure.rules.bits import is_whole
from nc_onnx.measure.rules.by_class import MOST_CLASSES
from nc_onnx.measure.rules.class_axes import (
    axis_of_probabilities,
    class_axes,
    is_masked,
    is_series,
    sample_rows,
    share_a_unit,
    shows_classes,
)
from nc_onnx.measure.rules.embeddings import POOLINGS
from nc_onnx.measure.rules.multilabel import are_decided, are_probabilities, may_be_several_labels
from nc_onnx.measure.rules.numbers import UnlikelyNumbers
from nc_onnx.measure.rules.ranking import has_one_score
from nc_onnx.measure.rules.rare import CONFIDENT, highest_of, is_confidence
from nc_onnx.measure.rules.sequences import UnlikelyTags, scores_a_vocabulary
from nc_onnx.numerics.grid import Array

STATED = "stated"
ASSUMED = "assumed"

# A search aims for half the tolerance of a count, which costs speed. For a less likely reading it
# aims only for nine tenths.
_RIVAL_LOSS_SHARE = 0.3
_NARROWEST_EMBEDDING = 64
# A lone logit beyond this would leave no doubt about any sample.
_LARGEST_LOGIT = 20.0


@dataclass(frozen=True)
class Reading:
    """One way to read an output."""

    rule: OutputRule
    #: STATED, ASSUMED, or where it is declared, such as "from config.json".
    basis: str
    #: The share of the rule's loss that a search steers by.
    weight: float = 1.0
    #: Whether the reading is so unlikely that it may only keep a model from passing.
    only_objects: bool = False

    @property
    def statement(self) -> str:
        """The kind as a user would state it, such as "logits:1"."""
        rule = self.rule
        axis = rule.output.axis and rule.output.model_axis(rule.output.axis)
        option = {"axis": axis, "pooling": rule.output.pooling}.get(rule.option or "")
        return rule.kind if option is None or rule.output.ndim <= 2 else f"{rule.kind}:{option}"


@dataclass(frozen=True)
class StatedKind:
    """A kind as the user states it: "logits", "logits:1" or "embedding:mean"."""

    kind: str
    axis: int | None = None
    pooling: str | None = None

    @classmethod
    def parse(cls, text: str) -> StatedKind:
        """Return the kind that `text` names, or raise ConfigError."""
        name, colon, option = (part.strip() for part in text.partition(":"))
        if not colon or text in output_rules:
            return cls(output_rules.find(text.strip()))
        kind = output_rules.find(name)
        takes = output_rules[kind].option
        if takes == "pooling":
            if option.lower() not in POOLINGS:
                raise ConfigError(f"Unknown pooling in {text!r}. {suggest(option, POOLINGS)}")
            return cls(kind, pooling=option.lower())
        if takes != "axis":
            raise ConfigError(f"The kind {kind!r} takes nothing after it, unlike {text!r}.")
        if not option.removeprefix("-").isdecimal():
            raise ConfigError(f"In {text!r}, give an axis, such as {kind}:1 or {kind}:-1.")
        return cls(kind, axis=int(option))

    def applied_to(self, output: Output) -> Output:
        """Return the output with this kind."""
        if self.axis is None:
            return replace(output, kind=self.kind, pooling=self.pooling)
        rank = output.ndim - (output.batch_axis is None)
        axes = {output.model_axis(axis): axis for axis in range(1, output.ndim)}
        axis = axes.get(self.axis + rank if self.axis < 0 else self.axis)
        if axis is None:
            raise _refusal(output, self.kind, f"it has no axis {self.axis} beside the batch's")
        return replace(output, kind=self.kind, axis=axis - output.ndim if self.axis < 0 else axis)


def stated_readings(output: Output) -> list[Reading]:
    """Return the readings of an output whose kind the user stated: one for each open layout."""
    assert output.kind is not None
    try:
        if output.examples[0].dtype.kind not in "fiub" and output.kind != "labels":
            raise TypeError("it holds no numbers")
        return _layouts(output.kind, output, STATED)
    except (ValueError, TypeError, IndexError) as error:
        raise _refusal(output, output.kind, str(error)) from error


def _refusal(output: Output, kind: str, cause: str) -> ConfigError:
    return ConfigError(
        f"Output {name_of(output.value)!r}, of shape {list(output.shape)}, cannot be read as "
        f"{kind!r}: {cause}. State another kind, or none."
    )


def declaration_for(output: Output, declarations: Sequence[Declaration]) -> Declaration | None:
    """Return the first declaration that speaks of this output."""
    if not output.is_float or output.is_selected:
        return None
    return next((each for each in declarations if each.fits(output.shape)), None)


def readings_of(output: Output, declarations: Sequence[Declaration]) -> list[Reading]:
    """Return the readings of an output whose kind nobody stated, the likeliest first."""
    likeliest = rule_for(output)
    if likeliest not in BUILT_IN:  # A plugin knows its outputs.
        return _layouts(likeliest.kind, output, ASSUMED)
    declared = declaration_for(output, declarations)
    if declared and declared.kind != "objects" and likeliest.kind != "labels":
        # A regression's columns may lie along any axis.
        axis = None if declared.kind == "numbers" else declared.axis
        known = replace(output, kind=declared.kind, axis=axis, pooling=declared.pooling)
        return _layouts(declared.kind, known, f"from {declared.source}")
    readings = _layouts(likeliest.kind, output, ASSUMED)
    if likeliest.kind == "numbers" and may_be_a_code(output.value) and is_whole(output):
        # A code that is off by one may be as wrong as any other.
        return [*readings, _rival("bits", output), _rival("labels", output)]
    return [*readings, *(_rivals(likeliest.kind, output) if output.is_float else ())]


def _layouts(kind: str, output: Output, basis: str) -> list[Reading]:
    first, *others = output_rules[kind].layouts(output)
    return [Reading(output_rules[kind](first), basis), *(_rival(kind, x, basis) for x in others)]


def _rival(kind: str, output: Output, basis: str = ASSUMED) -> Reading:
    rule = output_rules[kind](output)
    return Reading(rule, basis, _RIVAL_LOSS_SHARE if rule.predicts else 1.0)


def _unlikely_numbers(output: Output) -> Reading:
    return Reading(UnlikelyNumbers(output), ASSUMED, weight=0, only_objects=True)


def _rivals(likeliest: str, output: Output) -> Iterator[Reading]:
    """Yield the output's readings as other kinds than the likeliest."""
    if has_one_score(output) and not is_confidence(output):
        yield replace(_rival("ranking", output), only_objects=likeliest != "numbers")
    if likeliest == "numbers":
        yield from _rivals_of_numbers(output)
    elif likeliest == "logits":
        axis = class_axes(output)[0]
        rows = sample_rows(output, axis)
        is_sure = is_masked(rows) or scores_a_vocabulary(output)
        if not is_sure and axis_of_probabilities(output, logs=True) is None:
            yield _unlikely_numbers(output)
            # A softmax leaves logits around zero, where a sigmoid for each pushes most far under.
            if rows.mean() < -rows.std() / 2 and may_be_several_labels(rows):
                yield _rival("multilabel", replace(output, axis=axis))
    elif likeliest == "probabilities" and axis_of_probabilities(output) is None:
        # A lone sigmoid also bounds regressions.
        is_decided = are_decided(output.values())
        yield _unlikely_numbers(output) if is_decided else _rival("numbers", output)
    elif likeliest in ("multilabel", "embedding"):
        yield _unlikely_numbers(output)
    elif likeliest == "probabilities" and output.ndim == 2:
        yield _unlikely_numbers(output)  # A softmax also gives shares, as of a mixture.
    elif likeliest in ("scores", "mask"):
        yield from _rivals_of_scores(output)
    elif likeliest == "ctc":
        # A picture with one channel is a spectrogram, or a line of text in grey.
        if 1 in output.picture_channels:
            yield _rival("lines", output)
        if output.shape[class_axes(output)[0]] <= MOST_CLASSES:
            yield Reading(UnlikelyTags(output), ASSUMED, weight=0, only_objects=True)
    elif likeliest == "audio" and output.origins & {"MatMul", "Gemm"}:
        yield _rival("numbers", output)  # Vocoders end in a convolution or a squashing function.


def _rivals_of_scores(output: Output) -> Iterator[Reading]:
    highest = output.values().max()
    # Without a sigmoid, or without any event, these may be small numbers or a dark picture.
    is_squashed = bool(output.origins & {"Sigmoid", "Softmax"})
    is_score = (is_squashed or is_confidence(output)) and highest >= CONFIDENT
    yield _unlikely_numbers(output) if is_score else _rival("numbers", output)
    # The highest of a sigmoid's values also says whether anything was found at all.
    is_yes_or_no = highest_of(output) == {"Sigmoid"} and has_one_score(output)
    if is_yes_or_no and output.values().min() < 0.5 < highest:
        yield _rival("probabilities", output)
    if output.ndim in (2, 4) and highest > 0.5 and not is_confidence(output):
        axis = class_axes(output)[0]
        if 1 < output.shape[axis] <= MOST_CLASSES:
            yield _rival("multilabel", replace(output, axis=axis))


def _rivals_of_numbers(output: Output) -> Iterator[Reading]:
    if is_waveform(output):
        yield _rival("audio", output)
        return
    if output.ndim == 1 and not has_one_score(output):
        return
    is_linear = bool(head_widths(output.value))
    for axis in class_axes(output):
        rows = sample_rows(output, axis)
        if not rows.size:
            continue
        along = replace(output, axis=axis)
        if are_probabilities(output):
            if rows.min() < 0.5 < rows.max():
                yield _rival("multilabel", along)
        elif shows_classes(rows) or (is_linear and _may_be_classes(rows)):
            yield _rival("logits", along)
        if is_linear and may_be_several_labels(rows):
            yield _rival("multilabel", along)
    is_wide = output.ndim == 2 and output.is_fixed(1) and output.shape[1] >= _NARROWEST_EMBEDDING
    if is_wide and not is_series(sample_rows(output, -1)):
        yield _rival("embedding", output)


def _may_be_classes(rows: Array) -> bool:
    """Return whether nothing in a linear layer's values rules out that they are logits."""
    if rows.shape[1] == 1:
        return bool(rows.min() < 0 < rows.max() or np.abs(rows).mean() < _LARGEST_LOGIT)
    return share_a_unit(rows) and not is_series(rows)
