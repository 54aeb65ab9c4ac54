"""Accuracy-driven tuning: the search, its strategies, and the ranking of layers."""

from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.tuning._autotune import SequentialSampler, TuningConfig, autotune
from nc_onnx.tuning._tune import TuningResult, tune
from nc_onnx.tuning.experiment import Experiment
from nc_onnx.tuning.goal import Goal, Trial, TuningError
from nc_onnx.tuning.search import Search
from nc_onnx.tuning.sensitivity import rank_layers
from nc_onnx.tuning.strategies import register_strategy

__all__ = [
    "Experiment",
    "Goal",
    "LayerSensitivity",
    "Search",
    "SequentialSampler",
    "Trial",
    "TuningConfig",
    "TuningError",
    "TuningResult",
    "autotune",
    "rank_layers",
    "register_strategy",
    "tune",
]
