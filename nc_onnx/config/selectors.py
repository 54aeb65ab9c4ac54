"""Match the selectors that users write against a model's nodes."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nc_onnx.errors import ConfigError, suggest

OP_TYPE_PREFIX = "op_type:"


def select(selector: str, nodes: Mapping[str, str], *, whole: bool = False) -> list[str]:
    """Return the names of the nodes that a selector picks. Picking none is a ConfigError.

    Args:
        selector: `op_type:Conv`, an exact name, or a regular expression that matches from the start
            of a name.
        nodes: The operator type of each node, by name.
        whole: Whether a regular expression must also reach the end of the name.
    """
    if selector.startswith(OP_TYPE_PREFIX):
        wanted = selector.removeprefix(OP_TYPE_PREFIX)
        names = [name for name, op_type in nodes.items() if op_type == wanted]
        if not names:
            hint = suggest(wanted, dict.fromkeys(nodes.values()))
            raise ConfigError(f"The model has no node of operator type {wanted!r}. {hint}")
        return names
    if whole and selector in nodes:
        return [selector]
    try:
        pattern = re.compile(selector)
    except re.error as error:
        if selector in nodes:
            return [selector]
        raise ConfigError(
            f"{selector!r} is neither a node name nor a regular expression ({error}). "
            "Write '.*' for any text."
        ) from error
    matches = pattern.fullmatch if whole else pattern.match
    names = [name for name in nodes if name == selector or matches(name)]
    if not names:
        by_type = f"To select by operator type, write {OP_TYPE_PREFIX + selector!r}."
        hint = by_type if selector in nodes.values() else suggest(selector, nodes)
        raise ConfigError(f"The selector {selector!r} matches no node of the model. {hint}")
    return names
