"""The kinds of output, each with the one rule that judges it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nc_onnx.errors import ConfigError
from nc_onnx.measure.rules.audio import Audio
from nc_onnx.measure.rules.base import Claim, Output, OutputRule, Pair
from nc_onnx.measure.rules.bits import Bits
from nc_onnx.measure.rules.classes import Logits, Probabilities
from nc_onnx.measure.rules.detections import Detections, Objects
from nc_onnx.measure.rules.embeddings import Embedding, Features
from nc_onnx.measure.rules.labels import Labels
from nc_onnx.measure.rules.multilabel import MultiLabel
from nc_onnx.measure.rules.numbers import Numbers, State
from nc_onnx.measure.rules.ranking import Ranking
from nc_onnx.measure.rules.rare import Mask, Scores
from nc_onnx.measure.rules.sequences import Lines, Tokens, Transcript
from nc_onnx.measure.rules.sets import Items
from nc_onnx.registry import Registry

__all__ = [
    "BUILT_IN",
    "Claim",
    "Output",
    "OutputRule",
    "Pair",
    "output_rules",
    "register_output_rule",
    "rule_for",
]

_Rule = TypeVar("_Rule", bound=type[OutputRule])

BUILT_IN: tuple[type[OutputRule], ...] = (
    *(Numbers, State, Ranking, Audio, Logits, MultiLabel, Scores, Mask, Detections, Objects),
    *(Features, Embedding, Probabilities, Transcript, Lines, Tokens, Labels, Bits, Items),
)
#: The later a rule is entered, the earlier it is asked.
output_rules: Registry[type[OutputRule]] = Registry("output kind")
output_rules.update((rule.kind, rule) for rule in BUILT_IN)


def register_output_rule(kind: str) -> Callable[[_Rule], _Rule]:
    """Make a subclass of OutputRule the judge of one kind of output, replacing any other.

    Args:
        kind: The name by which users state the kind, as in `output_kinds={"y": "signs"}`.

    Example:
        @register_output_rule("signs")
        class Signs(OutputRule):
            def measure(self, pair):
                return {"loss": pair.mean((pair.want > 0) != (pair.got > 0))}
    """
    if not isinstance(kind, str) or not kind:
        raise ConfigError('register_output_rule needs a name: @register_output_rule("my_kind").')

    def register(rule: _Rule) -> _Rule:
        if not (isinstance(rule, type) and issubclass(rule, OutputRule)):
            raise ConfigError(f"The rule for {kind!r} must derive from nc_onnx.plugin.OutputRule.")
        rule.kind = kind
        output_rules[kind] = rule
        return rule

    return register


def rule_for(output: Output) -> type[OutputRule]:
    """Return the rule for the output's likeliest kind: the first that recognises it."""
    rules: list[type[OutputRule]] = list(output_rules.values())
    return next(rule for rule in reversed(rules) if rule.recognizes(output))
