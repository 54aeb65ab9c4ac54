"""What scripts for other tools bring, and what the tests look for in their results."""

import onnx

from nc_onnx import CalibrationDataReader


class Reader(CalibrationDataReader):
    def __init__(self, samples):
        self._left = iter(samples)

    def get_next(self):
        return next(self._left, None)


def constants(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def weight_types(model):
    return sorted(array.dtype.name for array in constants(model).values() if array.size >= 1024)


def input_grid(model, name="x"):
    """The scale and zero point that an input is quantized with."""
    node = next(n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] == name)
    scale, zero_point = (constants(model)[part] for part in node.input[1:])
    return float(scale), zero_point
