"""Recorded calls as data, and their replay, in which each model's outputs feed later calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from nc_onnx.errors import DataError


class Link(NamedTuple):
    """Says that an input was an output of an earlier call."""

    call: int
    model: str
    output: str


@dataclass(frozen=True)
class Given:
    """One input of a call. It has a link, a way to read it, or both."""

    shape: tuple[int, ...]
    nbytes: int
    link: Link | None = None
    read: Callable[[], Any] | None = None
    #: Equal for two inputs whose stored values are equal.
    key: str = ""


@dataclass(frozen=True)
class Call:
    """One run of a session."""

    number: int
    #: The number of the first of the calls that belong together, such as those for one clip.
    run: int
    #: The model's identity.
    model: str
    inputs: Mapping[str, Given]
    #: Equal for the calls of a model that set its switches alike.
    branch: int = 0
    #: The outputs that were asked for, if not all.
    outputs: tuple[str, ...] | None = None

    @property
    def links(self) -> list[Link]:
        return [given.link for given in self.inputs.values() if given.link]


class Runs(Protocol):
    """What a replay needs of a session."""

    output_names: list[str]

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]: ...


class Step(NamedTuple):
    """One replayed call. A call that got no session has no outputs."""

    call: Call
    feed: dict[str, Any]
    outputs: dict[str, Any]
    seconds: float


def replay(calls: Sequence[Call], session_for: Callable[[Call], Runs | None]) -> Iterator[Step]:
    """Run calls again, feeding each linked input with the output that the replay gave.

    Args:
        calls: In the order in which they were made.
        session_for: The session for a call, or None to skip it. An input that is linked to a
            skipped call gets its recorded value.
    """
    last_reader = {link: call.number for call in calls for link in call.links}
    held: dict[Link, np.ndarray] = {}

    def value_of(given: Given) -> Any:
        if given.link is None or given.link not in held:
            if given.read is None:
                raise DataError("The recording lacks a call that another reads. Record again.")
            return given.read()
        own = held[given.link]
        return own.reshape(given.shape) if own.size == np.prod(given.shape) else own

    for call in calls:
        feed = {name: value_of(given) for name, given in call.inputs.items()}
        outputs = {}
        seconds = 0.0
        if (session := session_for(call)) is not None:
            names = call.outputs or session.output_names
            start = time.perf_counter()
            outputs = dict(zip(names, session.run(feed, names), strict=True))
            seconds = time.perf_counter() - start
        for name, value in outputs.items():
            if (link := Link(call.number, call.model, name)) in last_reader:
                held[link] = value
        for link in call.links:
            if last_reader[link] == call.number:
                held.pop(link, None)
        yield Step(call, feed, outputs, seconds)
