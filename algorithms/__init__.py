"""The built-in algorithms. Importing this package registers them."""

from . import dynamic_quant, rtn, static_quant  # noqa: F401
from .adaround import AdaRoundConfig
from .auto import AutoConfig
from .awq import AWQConfig
from .bias_correction import BiasCorrectionConfig
from .centring import CentringConfig
from .cle import CLEConfig
from .conv_as_matmul import ConvAsMatMulConfig
from .gptq import GPTQConfig, gptq_solve
from .hadamard import HadamardConfig
from .half_precision import HalfPrecisionConfig
from .hqq import HQQConfig
from .judge import JudgeConfig
from .kv_cache import KVCacheConfig
from .last_logits import LastLogitsConfig
from .mixed_precision import MixedPrecisionConfig
from .precompute import PrecomputeConfig
from .rotation import RotationConfig
from .smooth_quant import SmoothQuantConfig
from .streamline import StreamlineConfig

__all__ = [
    "AWQConfig",
    "AdaRoundConfig",
    "AutoConfig",
    "BiasCorrectionConfig",
    "CLEConfig",
    "CentringConfig",
    "ConvAsMatMulConfig",
    "GPTQConfig",
    "HQQConfig",
    "HadamardConfig",
    "HalfPrecisionConfig",
    "JudgeConfig",
    "KVCacheConfig",
    "LastLogitsConfig",
    "MixedPrecisionConfig",
    "PrecomputeConfig",
    "RotationConfig",
    "SmoothQuantConfig",
    "StreamlineConfig",
    "gptq_solve",
]
