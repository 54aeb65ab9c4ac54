"""Quantize a model in one call: python examples/quick_start.py [OUTPUT]"""

import sys

from _network import network, samples

import nc_onnx

output = sys.argv[1] if len(sys.argv) > 1 else "quick_start.int8.onnx"

# With no config, a recipe is chosen from the graph and the data. A path works as the model too.
result = nc_onnx.quantize(network(), output, data=samples())
print(result.report, end="\n\n")

# A config takes the choices back. This one leaves the last layer in float.
config = nc_onnx.StaticQuantConfig(calibrate_method="mse").set_local("head", "fp32")
print(nc_onnx.quantize(network(), config=config, data=samples()).report)
