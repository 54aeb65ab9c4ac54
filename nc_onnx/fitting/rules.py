"""Rewrite rules: a pattern to find, a check with a reason, and a replacement."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import onnx_ir as ir

from nc_onnx.config import BaseConfig
from nc_onnx.fitting.context import Context
from nc_onnx.fitting.stages import Stage
from nc_onnx.graph.editor import GraphEditor
from nc_onnx.graph.values import name_of
from nc_onnx.ops.layers import layers_of
from nc_onnx.progress import log


@dataclass(frozen=True, kw_only=True)
class Match:
    """One place where a rule's pattern occurs. A subclass adds what the replacement must know.

    Args:
        replaced: The nodes that go away. The new nodes stand for them, in the scope of the last.
        kept: The nodes that stay, but that the rule edits or relies on.
        count: For the report, the number of places, if one match holds several.
    """

    replaced: Sequence[ir.Node] = ()
    kept: Sequence[ir.Node] = ()
    count: int = 1


_Match = TypeVar("_Match", bound=Match)


class RewriteRule(ABC, Generic[_Match]):
    """A rewrite of the graph that keeps what it computes. `apply_rules` runs it.

    For example:

        class SquareByMul(RewriteRule[Match]):
            name = "square_by_mul"

            def find(self, context, nodes):
                return [Match(replaced=[node]) for node in nodes if is_op(node, "Pow")]

            def check(self, context, match):
                exponent = array_of(match.replaced[0].inputs[1])
                is_square = exponent is not None and exponent.shape == () and exponent == 2
                return None if is_square else "its exponent is not the constant 2"

            def replace(self, context, editor, match):
                base = name_of(match.replaced[0].inputs[0])
                editor.write("Mul", [base, base], [name_of(match.replaced[0].outputs[0])])
    """

    #: What the report calls the rule.
    name: ClassVar[str]
    #: REWRITE for a rule on the float graph, and FINISH for one on the quantized graph.
    stage: ClassVar[Stage] = Stage.REWRITE

    @abstractmethod
    def find(self, context: Context, nodes: Collection[ir.Node]) -> Iterable[_Match]:
        """The places where the pattern occurs. This must not change the graph.

        Args:
            context: The run.
            nodes: The nodes that may be rewritten, in the graph's order. A match that holds any
                other node is skipped.
        """

    def check(self, context: Context, match: _Match) -> str | None:
        """The reason to leave `match` as it is, or None to replace it."""
        return None

    @abstractmethod
    def replace(self, context: Context, editor: GraphEditor, match: _Match) -> None:
        """Queue on `editor` the new nodes for `match`. They are committed after the last match."""

    def update_statistics(self, context: Context, matches: Sequence[_Match]) -> None:
        """Tell `context.calibrator` of the tensors whose values the replaced `matches` changed."""
        return

    def matches(self, context: Context, config: BaseConfig) -> list[_Match]:
        """The matches that `config` selects, that pass the check, and that do not overlap."""
        chosen = context.resolve(config)
        selected = {name for name, own in chosen.items() if not isinstance(own, str)}
        selected -= context.excluded()
        allowed = dict.fromkeys(n for n in context.model.graph.all_nodes() if n.name in selected)
        selections = [context.resolve(each) for each in context.configs]
        taken: set[ir.Node] = set()

        def objection(match: _Match) -> str | None:
            if not all(node in allowed for node in (*match.replaced, *match.kept)):
                return "a config excludes one of its nodes, or does not select it"
            if not taken.isdisjoint(match.replaced):
                return "an earlier match replaces one of its nodes"
            layers = [name_of(node) for node in match.replaced if layers_of(node)]
            for selection in selections:
                if any(selection.get(name) != selection.get(layers[0]) for name in layers[1:]):
                    return "a config treats its layers differently"
            return self.check(context, match)

        matches = []
        for match in self.find(context, allowed.keys()):
            if reason := objection(match):
                names = [node.name for node in match.replaced or match.kept]
                log(logging.DEBUG, f"The rewrite {self.name} skips {names}: {reason}.")
            else:
                taken.update(match.replaced)
                matches.append(match)
        return matches


def apply_rules(context: Context, config: BaseConfig, rules: Iterable[RewriteRule[Any]]) -> bool:
    """Apply rewrite rules in turn, each to the result of the one before. Returns whether any acted.

    A rule that acted is named in the report. The reason for each skipped match is logged.

    Args:
        context: The run, in the rules' stage.
        config: Selects the nodes that may be rewritten. No node that any config of the run
            excludes is among them.
        rules: The rules, in the order to apply them.
    """
    acted = False
    for rule in rules:
        matches = rule.matches(context, config)
        if not matches:
            continue
        with context.editing() as editor:
            for match in matches:
                if match.replaced:
                    editor.in_place_of(*match.replaced)
                else:
                    editor.beside(None)
                rule.replace(context, editor, match)
            rule.update_statistics(context, matches)
        context.rewrites[rule.name] = sum(match.count for match in matches)
        acted = True
    return acted
