"""The kinds of output, each with the one rule that judges it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nc_onnx.errors import ConfigError
from nc_onnx.measure.rules.base import Output, OutputRule, Pair
from nc_onnx.measure.rules.classes import Logits, Probabilities
from nc_onnx.measure.rules.labels import Labels
from nc_onnx.measure.rules.numbers import Embedding, Numbers
from nc_onnx.measure.rules.rare import Detections, Mask, Scores
from nc_onnx.measure.rules.sequences import Tokens, Transcript
from nc_onnx.measure.rules.sets import Items
from nc_onnx.registry import Registry

__all__ = ["Output", "OutputRule", "Pair", "output_rules", "register_output_rule", "rule_for"]

_Rule = TypeVar("_Rule", bound=type[OutputRule])

#: The later a rule is entered, the earlier it is asked.
output_rules: Registry[type[OutputRule]] = Registry("output kind")
output_rules.update(
    (rule.kind, rule)
    for rule in (
        *(Numbers, Logits, Scores, Mask, Detections, Embedding, Probabilities),
        *(Transcript, Tokens, Labels, Items),
    )
)


def register_output_rule(kind: str) -> Callable[[_Rule], _Rule]:
    """Make a subclass of OutputRule the judge of outputs of `kind`, replacing any other."""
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
    rules: list[type[OutputRule]] = list(output_rules.values())
    return next(rule for rule in reversed(rules) if rule.recognizes(output))
