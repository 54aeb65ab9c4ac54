"""Neural Compressor's module `tuning`. Its names are nc_onnx's own."""

from nc_onnx.tuning import SequentialSampler, TuningConfig, autotune

__all__ = ["SequentialSampler", "TuningConfig", "autotune", "default_sampler"]

default_sampler = SequentialSampler
