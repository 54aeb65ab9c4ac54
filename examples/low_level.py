"""Calibrate with ONNXRTAugment, then run Quantizer: python examples/low_level.py [OUTPUT]"""

import sys

from _network import network, samples

import nc_onnx
from nc_onnx.utility import dtype_mapping, get_model_info

output = sys.argv[1] if len(sys.argv) > 1 else "low_level.int8.onnx"
model = nc_onnx.ONNXModel(network())

op_types = ["Conv", "Relu", "GlobalAveragePool", "Flatten", "Gemm"]
entry = {
    "weight": {"dtype": dtype_mapping["int8"], "scheme": "sym", "granularity": "per_channel"},
    "activation": {"dtype": dtype_mapping["uint8"], "scheme": "asym", "quant_mode": "static"},
}
q_config = {name: entry for name, _ in get_model_info(model, op_types)}

dataloader = [(feed, None) for feed in samples()]  # pairs of inputs and label
parameters = nc_onnx.ONNXRTAugment(model, dataloader, op_types).dump_calibration(q_config)
print("Zero point and scale of x:", *parameters["x"])

# reduce_range keeps the kernels of processors without VNNI from saturating.
quantizer = nc_onnx.Quantizer(
    model, q_config, "qlinearops", True, parameters, op_types, reduce_range=True
)
quantized = quantizer.quantize_model()
print("Operators:", *(node.op_type for node in quantized.graph.node))
model.save(output)
print(nc_onnx.compare(network(), output, data=samples()))
