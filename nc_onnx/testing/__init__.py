"""Small models, and one call that checks an algorithm beside every quantizer, format and target."""

from nc_onnx.testing._check import check_algorithm
from nc_onnx.testing._models import convnet, mlp, transformer

__all__ = ["check_algorithm", "convnet", "mlp", "transformer"]
