"""Select nodes by their position in the graph, for `input_nodes` and `subgraphs_to_exclude`."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from nc_onnx.errors import ConfigError, suggest
from nc_onnx.graph.traversal import all_nodes, reachable
from nc_onnx.graph.values import name_of, reads, subgraphs_of


class Regions:
    """Finds regions between a model's named nodes. A subgraph's nodes go with its If or Loop."""

    def __init__(self, model: ir.Model) -> None:
        self.nodes = {name_of(node): node for node in all_nodes(model)}
        self._fed = {value for value in model.graph.inputs if not value.is_initializer()}
        self._before: dict[ir.Node, list[ir.Node]] = {}
        self._after: dict[ir.Node, list[ir.Node]] = {node: [] for node in self.nodes.values()}
        for node in self.nodes.values():
            self._before[node] = [p for value in reads(node) if (p := value.producer()) is not None]
            for producer in self._before[node]:
                self._after[producer].append(node)

    def outside(self, first: Sequence[str], last: Sequence[str]) -> set[str]:
        """Return the names of the nodes that lie on no path from one of `first` to one of `last`.

        Both ends belong to a path. An empty list leaves that end open.
        """
        inside = set(self.nodes.values())
        if first:
            inside &= reachable(self._named(first, "input_nodes"), self._after.__getitem__)
        if last:
            inside &= reachable(self._named(last, "output_nodes"), self._before.__getitem__)
        if not inside:
            raise ConfigError("No path leads from input_nodes to output_nodes. Check their order.")
        return set(self.nodes) - _with_bodies(inside)

    def between(self, starts: Sequence[str], ends: Sequence[str]) -> set[str]:
        """Return the names of the nodes from `starts` to `ends`, both included.

        It is a ConfigError if a model input reaches `ends` without passing one of `starts`.
        """
        border = set(self._named(starts, "subgraphs_to_exclude"))
        found = reachable(
            self._named(ends, "subgraphs_to_exclude"),
            lambda node: () if node in border else self._before[node],
        )
        leaks = [name_of(node) for node in found - border if not self._fed.isdisjoint(reads(node))]
        if leaks:
            raise ConfigError(
                f"The subgraph from {list(starts)} to {list(ends)} is open: {min(leaks)!r} leads "
                "into it from a model input. Add a start node on that path."
            )
        return _with_bodies(found)

    def _named(self, names: Sequence[str], field: str) -> list[ir.Node]:
        for name in names:
            if name not in self.nodes:
                hint = suggest(name, self.nodes)
                raise ConfigError(f"{field} names {name!r}, which is not a node. {hint}")
        return [self.nodes[name] for name in names]


def _with_bodies(nodes: set[ir.Node]) -> set[str]:
    nested = reachable(nodes, lambda node: (n for body in subgraphs_of(node) for n in body))
    return set(map(name_of, nested))
