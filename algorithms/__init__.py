"""The built-in algorithms. Importing this package registers them."""

from . import dynamic_quant, rtn, static_quant  # noqa: F401
from .auto import AutoConfig
from .mixed_precision import MixedPrecisionConfig

__all__ = ["AutoConfig", "MixedPrecisionConfig"]
