"""Neural Compressor's weight-only quantizer classes, and the configs of their algorithms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from nc_onnx.compat._options import refuse_ratios, weight_format
from nc_onnx.compat.neural_compressor._entry import _quantize
from nc_onnx.config import QuantFormat, WeightFormat
from nc_onnx.errors import ConfigError, check_choice
from nc_onnx.fitting.levels import BASIC, at_level


@dataclass
class RTNWeightOnlyQuantConfig:
    """The settings of round-to-nearest quantization. `ratios` other than 1 are refused."""

    algorithm: ClassVar[str] = "RTN"

    ratios: Mapping[str, float] | None = None
    layer_wise_quant: bool = False
    quant_format: Any = QuantFormat.QOperator


@dataclass
class GPTQWeightOnlyQuantConfig:
    """The settings of GPTQ. `block_size` is the solver's, and not the size of a scale's group."""

    algorithm: ClassVar[str] = "GPTQ"

    calibration_data_reader: Any
    percdamp: float = 0.01
    block_size: int = 128
    actorder: bool = False
    mse: bool = False
    perchannel: bool = True
    layer_wise_quant: bool = False
    quant_format: Any = QuantFormat.QOperator


@dataclass
class AWQWeightOnlyQuantConfig:
    """The settings of AWQ, which searches channel scales and clipping on the data."""

    algorithm: ClassVar[str] = "AWQ"

    calibration_data_reader: Any
    enable_auto_scale: bool = True
    enable_mse_search: bool = True
    quant_format: Any = QuantFormat.QOperator


@dataclass(eq=False)
class MatMulNBitsQuantizer:
    """Quantizes the weights of MatMul nodes in blocks.

    Attributes:
        model: A path, a ModelProto or an ONNXModel. After `process`, it is the quantized
            ModelProto.
        block_size: How many weights share a scale.
        is_symmetric: Whether blocks have no zero point of their own.
        is_signed: Whether the integers are signed. This needs the QDQ format.
        accuracy_level: How MatMulNBits computes: 4 in int8, and 0 or 1 in float32.
        nodes_to_exclude: The names of the nodes that stay float.
        algo_config: The settings of RTN, GPTQ or AWQ. The default is RTN.
        n_bits: The bits of each weight.
        providers: The execution providers that run the calibration data.
        optimization_level: As for `quantize`.
    """

    model: Any
    block_size: int = 128
    is_symmetric: bool = False
    is_signed: bool = False
    accuracy_level: int | None = 0
    nodes_to_exclude: Sequence[str] | None = None
    algo_config: Any = None
    n_bits: int = 4
    providers: Sequence[str] = ("CPUExecutionProvider",)
    optimization_level: Any = BASIC

    def process(self) -> None:
        """Quantize the model, and put the result in `model`. The given one is not changed."""
        chosen = self.algo_config or RTNWeightOnlyQuantConfig()
        check_choice("algo_config", getattr(chosen, "algorithm", chosen), ("RTN", "GPTQ", "AWQ"))
        fields = {name: value for name, value in vars(chosen).items() if name != "algorithm"}
        data = fields.pop("calibration_data_reader", None)
        refuse_ratios(fields.pop("ratios", None))
        fields |= self._storage(weight_format(fields.pop("quant_format", QuantFormat.QOperator)))
        fields |= {
            "weight_bits": self.n_bits,
            "weight_group_size": self.block_size if fields.get("perchannel", True) else -1,
            "weight_sym": self.is_symmetric,
            "accuracy_level": self.accuracy_level or 0,
            "op_types_to_quantize": ["MatMul"],
            "nodes_to_exclude": list(self.nodes_to_exclude or ()) or None,
            "providers": self.providers,
        }
        config = at_level({chosen.algorithm.lower(): fields}, self.optimization_level)
        self.model = _quantize(self.model, config, data)

    def _storage(self, stored: WeightFormat) -> dict[str, Any]:
        if stored is WeightFormat.DequantizeLinear:
            dtype = f"{'' if self.is_signed else 'u'}int{4 if self.n_bits <= 4 else 8}"
            return {"weight_format": stored, "storage_type": dtype}
        if self.is_signed:
            raise ConfigError("is_signed needs QuantFormat.QDQ: MatMulNBits is always unsigned.")
        return {"weight_format": stored}


class MatMul4BitsQuantizer(MatMulNBitsQuantizer):
    """MatMulNBitsQuantizer with 4 bits."""

    def __init__(
        self,
        model: Any,
        block_size: int = 128,
        is_symmetric: bool = False,
        is_signed: bool = False,
        accuracy_level: int | None = 0,
        nodes_to_exclude: Sequence[str] | None = None,
        algo_config: Any = None,
        providers: Sequence[str] = ("CPUExecutionProvider",),
        optimization_level: Any = BASIC,
    ) -> None:
        shared = block_size, is_symmetric, is_signed, accuracy_level, nodes_to_exclude, algo_config
        super().__init__(model, *shared, 4, providers, optimization_level)
