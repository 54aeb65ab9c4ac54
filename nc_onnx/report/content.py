"""What a report holds, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from nc_onnx.measure.figures import (
    Check,
    FloatConstant,
    LayerErrorReport,
    OutputReport,
    Word,
)


@dataclass(frozen=True)
class LayerReport:
    """One node with a constant weight, under its name in the float model."""

    name: str
    op_type: str
    weights: int
    #: Such as "static int8", or "" where the model came from another tool.
    form: str = ""
    #: The operator that the runtime runs, or "" if it was not looked up.
    kernel: str = ""
    integer: bool = False
    #: Why the layer has no integer kernel.
    reason: str = ""
    #: If a rewrite merged it with other layers, the name that the merged layer goes by.
    merged_into: str = ""

    @property
    def node(self) -> str:
        """The name of the node that does the layer's work."""
        return self.merged_into or self.name


@dataclass(frozen=True)
class OperatorReport:
    """One type of operator that the runtime runs for the quantized model, after its fusions."""

    op_type: str
    nodes: int
    #: Its share, from 0 to 1, of the time of all operators.
    share: float


@dataclass
class CacheReport:
    """An int8 key/value cache. The `float_` figures are the same model's with a float one."""

    bytes_per_token: int
    float_bytes_per_token: int
    #: The length of the context that was timed, or 0 if none was.
    tokens: int = 0
    #: The times to read that context as a prompt, and then to take one step.
    prompt_ms: float = 0.0
    float_prompt_ms: float = 0.0
    decode_ms: float = 0.0
    float_decode_ms: float = 0.0


class Analysis:
    """Layer errors that are measured on first use. The models are let go afterwards."""

    def __init__(
        self,
        measure: Callable[[], list[LayerErrorReport]] | None = None,
        known: list[LayerErrorReport] | None = None,
    ) -> None:
        self._measure = measure
        self.known = known

    def result(self) -> list[LayerErrorReport]:
        if self._measure is not None:
            self.known = self._measure()
            self._measure = None
        return self.known or []

    def __reduce__(self) -> tuple[Any, ...]:
        return Analysis, (None, self.known)  # a copy does not take the models along


@dataclass(frozen=True)
class TrialReport:
    """One evaluation of a tuning run. A trial that failed has an `error` and no score."""

    number: int
    description: str
    score: float | None = None
    loss: float | None = None
    bytes: int | None = None
    met: bool = False
    error: str | None = ""
    seconds: float = 0.0
    figures: dict[str, float | None] = field(default_factory=dict, hash=False)
    speedup: float | None = None
    latency_ms: float | None = None
    #: Whether no other trial beats it on loss, size and speed. Only such a one has its recipe.
    pareto: bool = False
    recipe: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass
class Evidence:
    """A report without the means to store or show it."""

    float_bytes: int
    quantized_bytes: int
    #: The dict form of the config that ran. `quantize` makes the same model from it.
    recipe: dict[str, Any] = field(default_factory=dict)
    #: The recipe in words, with why it was chosen if it was.
    description: str = ""
    target: str = ""
    outputs: list[OutputReport] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    #: How many batches `outputs` were compared on, and whether calibration never saw them.
    samples: int = 0
    held_out: bool = False
    float_latency_ms: float | None = None
    quantized_latency_ms: float | None = None
    warnings: list[str] = field(default_factory=list)
    trials: list[TrialReport] = field(default_factory=list)
    #: Whether tuning met its goal, or None if the model was not tuned.
    goal_met: bool | None = None
    #: The layers that tuning or mixed precision moved to a higher precision.
    raised_layers: list[str] = field(default_factory=list)
    _analysis: Analysis = field(default_factory=Analysis, repr=False, compare=False)
    verdict: Word = "unverified"
    #: The task's figure that the verdict rests on, in words.
    reason: str = "nothing was measured, which takes data and verification"
    #: The figures of each group of samples. The first group is the largest.
    checks: list[Check] = field(default_factory=list)
    #: What the samples did not show.
    unchecked: list[str] = field(default_factory=list)
    float_constants: list[FloatConstant] = field(default_factory=list)
    #: For a decoder, the time for one more token. The latencies above are then for a prompt.
    float_decode_ms: float | None = None
    quantized_decode_ms: float | None = None
    #: For a decoder whose key/value cache is int8, what that gains and costs.
    cache: CacheReport | None = None
    #: The operators that take the most time in the run that was timed, the costliest first.
    operators: list[OperatorReport] = field(default_factory=list)
    #: For each rewrite rule that acted, by name, the number of places.
    rewrites: dict[str, int] = field(default_factory=dict)
    #: Options that would make the model faster, each with the gain that was measured.
    suggestions: list[str] = field(default_factory=list)
    #: Where the figures were measured, and whether that only stood in for the target.
    runtime: str = ""
    emulated: bool = False
    #: The oldest release of onnxruntime that loads the model.
    min_runtime: str = ""
    #: The "type", "scale" and "zero_point" of each input and output that became integer.
    integer_io: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: For a folder: the input's files and subfolders that the output lacks, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: For a folder: the report of each model in it, by file name.
    parts: dict[str, Self] = field(default_factory=dict)

    @property
    def layer_errors(self) -> list[LayerErrorReport]:
        """Each layer's error, in graph order. The first use runs both models; it needs data."""
        return self._analysis.result()

    @property
    def shrink(self) -> float:
        return self.float_bytes / self.quantized_bytes

    @property
    def speedup(self) -> float | None:
        if not self.float_latency_ms or not self.quantized_latency_ms:
            return None
        return self.float_latency_ms / self.quantized_latency_ms

    @property
    def decode_speedup(self) -> float | None:
        if not self.float_decode_ms or not self.quantized_decode_ms:
            return None
        return self.float_decode_ms / self.quantized_decode_ms

    @property
    def integer_layers(self) -> int:
        in_parts = sum(part.integer_layers for part in self.parts.values())
        return in_parts + sum(layer.integer for layer in self.layers)
