"""check_algorithm."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx

from nc_onnx.config import BaseConfig, ComposableConfig, ConfigLike, as_config
from nc_onnx.errors import (
    AccuracyError,
    ConfigError,
    NcOnnxWarning,
    NothingToQuantizeError,
    PluginError,
)
from nc_onnx.ops.targets import TARGETS, Target, get_target
from nc_onnx.run.entry import quantize
from nc_onnx.testing._models import Case, convnet, mlp, transformer
from nc_onnx.tuning.experiment import Experiment

_MODELS = (mlp, convnet, transformer)
_QUANTIZERS: dict[str, dict[str, Any]] = {
    "static_quant": {"static_quant": {}},
    "static_quant as operators": {"static_quant": {"quant_format": "qoperator"}},
    "dynamic_quant": {"dynamic_quant": {}},
    "rtn": {"rtn": {}},
    "rtn behind DequantizeLinear": {
        "rtn": {"weight_bits": 8, "weight_format": "dequantize_linear"}
    },
}
_REFUSALS = (ConfigError, NothingToQuantizeError, AccuracyError)
_FITTED_SAMPLES = 8
_JUDGED_SAMPLES = 4
# With nothing to compare to, only a result that is mostly noise counts as a fault.
_MOST_LOSS_ALONE = 5.0
_NEGLIGIBLE_LOSS = 1e-7


def check_algorithm(
    config: ConfigLike,
    *,
    tolerance_db: float = 3.0,
    targets: Iterable[str | Target] | None = None,
) -> dict[str, float]:
    """Run an algorithm alone, and beside each quantizer and format on each registered target.

    Every result must be a valid model, and at most `tolerance_db` worse on unseen samples than the
    quantizer's own. Alone, its config read back from JSON must make the same model. An algorithm
    may refuse a combination with a ConfigError or an AccuracyError, but not all of them.

    Returns:
        What the algorithm gains in dB, for each combination with a quantizer that it ran in.

    Raises:
        PluginError: With every combination that failed, and why.
    """
    own = as_config(config)
    gains = {}
    has_run = False
    faults: list[tuple[str, Exception | None]] = []
    for make, target, quantizer in _combinations([get_target(t) for t in targets or TARGETS]):
        label = f"{make.__name__}, {target.name}, {quantizer or 'alone'}"
        bench = _Bench.of(make, target)
        if quantizer and (_names(own) & _QUANTIZERS[quantizer].keys() or not bench.loss(quantizer)):
            continue
        parts = as_config(_QUANTIZERS[quantizer]).parts if quantizer else []
        try:
            loss = bench.checked_loss(ComposableConfig([*parts, *own.parts]), again=not quantizer)
        except _REFUSALS:
            continue
        except Exception as error:  # an algorithm may raise anything
            faults.append((f"{label}: {type(error).__name__}: {error}", error))
            continue
        has_run = True
        if quantizer:
            gains[label] = 10 * math.log10((bench.loss(quantizer) or 0) / loss)
            if gains[label] < -tolerance_db:
                faults.append((f"{label}: {-gains[label]:.1f} dB worse than without it", None))
        elif loss > _MOST_LOSS_ALONE:
            faults.append((f"{label}: the outputs are mostly noise", None))
    names = " + ".join(sorted(_names(own)))
    if faults:
        lines = "".join(f"\n  {message}" for message, _ in faults)
        cause = next((error for _, error in faults if error), None)
        raise PluginError(f"{names} fails in {len(faults)} combination(s):{lines}") from cause
    if not has_run:
        raise PluginError(f"{names} refused every combination, so nothing was checked.")
    return gains


def _names(config: BaseConfig) -> set[str]:
    return {part.name for part in config.parts}


def _combinations(targets: list[Target]) -> Iterator[tuple[Callable[..., Case], Target, str]]:
    """The first target gets every model. The others take them in turn."""
    models = itertools.cycle(_MODELS)
    for index, target in enumerate(targets):
        for quantizer in ("", *_QUANTIZERS):
            yield from (
                (make, target, quantizer) for make in ([next(models)] if index else _MODELS)
            )
        next(models)


class _Bench:
    """One model on one target, and what each quantizer loses there by itself."""

    _kept: dict[tuple[object, str], _Bench] = {}  # noqa: RUF012

    def __init__(self, make: Callable[..., Case], target: Target) -> None:
        self._model, samples = make(_FITTED_SAMPLES + _JUDGED_SAMPLES)
        self._target = target
        self._samples = samples[:_FITTED_SAMPLES]
        unseen = samples[_FITTED_SAMPLES:]
        self._judge = Experiment(self._model, eval_data=unseen, target=target, threads=1).judge
        self.loss = functools.cache(self._loss)

    @classmethod
    def of(cls, make: Callable[..., Case], target: Target) -> _Bench:
        """Kept, since a test suite checks one algorithm after another."""
        if (kept := cls._kept.get((make, target.name))) is None or kept._target is not target:
            kept = cls._kept[make, target.name] = cls(make, target)
        return kept

    def _loss(self, quantizer: str) -> float | None:
        """None if the target does not take this quantizer."""
        try:
            return self.checked_loss(as_config(_QUANTIZERS[quantizer]), again=False)
        except _REFUSALS:
            return None

    def checked_loss(self, config: BaseConfig, *, again: bool) -> float:
        run = functools.partial(
            quantize, self._model, data=self._samples, target=self._target, verify=False, threads=1
        )
        with warnings.catch_warnings(action="ignore", category=NcOnnxWarning):
            result = run(config=config)
            if again and run(config=_stored(config)).model != result.model:
                raise PluginError("the same config, read back from JSON, gives another model")
        onnx.checker.check_model(result.model, full_check=True)
        return max(self._judge(result), _NEGLIGIBLE_LOSS)


def _stored(config: BaseConfig) -> BaseConfig:
    try:
        return BaseConfig.from_json_string(config.to_json_string())
    except ConfigError as error:  # which would count as a refusal
        raise PluginError(f"its config does not survive JSON: {error}") from error
