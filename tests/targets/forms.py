"""One small job for each form of result that onnxruntime's CPU provider runs.

tests/arm runs the results on Arm processors, and benchmarks/releases.py on old releases.
"""

import numpy as np

from tests.models import networks
from tests.models.written import written


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def outlier_layer():
    """A layer whose input has one huge feature, which the weights ignore."""
    weight = np.random.default_rng(0).integers(-7, 8, (1024, 16)).astype(np.float32)
    weight[::32] = 7
    weight[5] = 0
    model, samples = written("(float[4,1024] x) => (float[4,16] y) { y = MatMul(x, w) }", w=weight)
    for sample in samples:
        sample["x"][:, 5] = 200
    return model, samples


def experts(outlier=0.0):
    """A mixture of experts. `outlier` is the size of an input feature that the weights ignore."""
    up = normal(4, 64, 512) / 22
    up[:, :, 5] = 0
    model, samples = written(
        """(float[4,512] x) => (float[4,512] y) { g = Slice(x, zero, four, one)
            y = com.microsoft.MoE <k=2, normalize_routing_weights=1, activation_type="relu">
                (x, g, up, bias, down) }""",
        zero=[0],
        four=[4],
        one=[1],
        up=up,
        bias=normal(4, 64) / 10,
        down=normal(4, 512, 64) / 8,
    )
    for sample in samples:
        sample["x"][:, 5] = outlier
    return model, samples


def experts_with_outlier():
    return experts(200.0)


def recurrent():
    text = "(float[5,1,32] x) => (float[5,1,1,32] y) { y = LSTM <hidden_size=32> (x, w, r) }"
    return written(text, w=normal(1, 128, 32) / 6, r=normal(1, 128, 32)[:, ::-1] / 6)


def rtn(bits, **fields):
    return {"rtn": {"weight_bits": bits, **fields}}


def static(**fields):
    return {"static_quant": fields}


#: By name: the function that builds the model and its samples, the config, and the target.
FORMS = {
    "default, CNN": (networks.resnet, None, "cpu"),
    "default, mobile CNN": (networks.mobilenet, None, "cpu"),
    "default, encoder": (networks.encoder, None, "cpu"),
    "default, decoder": (networks.decoder, None, "cpu"),
    "default, decoder without dot products": (networks.decoder, None, "cpu-armv8"),
    "default, LSTM": (recurrent, None, "cpu"),
    "default, experts": (experts, None, "cpu"),
    "pairs, encoder": (networks.encoder, static(), "cpu"),
    "int8 pairs": (networks.resnet, static(activation_type="int8"), "cpu"),
    "16-bit pairs": (networks.resnet, static(activation_type="uint16"), "cpu"),
    "integer operators, CNN": (networks.mobilenet, static(quant_format="qoperator"), "cpu"),
    "integer operators, encoder": (networks.encoder, static(quant_format="qoperator"), "cpu"),
    "run-time scales, CNN": (networks.resnet, "dynamic_quant", "cpu"),
    "run-time scales, encoder": (networks.encoder, "dynamic_quant", "cpu"),
    "run-time scales, standard operators": (networks.mlp, "dynamic_quant", "onnx"),
    "8-bit blocks": (outlier_layer, rtn(8), "cpu"),
    "4-bit blocks": (outlier_layer, rtn(4), "cpu"),
    "4-bit blocks of 128": (outlier_layer, rtn(4, weight_group_size=128), "cpu"),
    "4-bit rows": (outlier_layer, rtn(4, weight_group_size=-1), "cpu"),
    "4-bit asymmetric blocks": (outlier_layer, rtn(4, weight_sym=False), "cpu"),
    "4-bit blocks, standard operators": (outlier_layer, rtn(4), "onnx"),
    "4-bit blocks behind a Cast": (outlier_layer, rtn(4, weight_format="cast"), "cpu"),
    "4-bit decoder": (networks.decoder, rtn(4), "cpu"),
    "4-bit decoder, standard operators": (networks.decoder, rtn(4), "onnx"),
    "4-bit experts": (experts_with_outlier, rtn(4), "cpu"),
    "2-bit blocks": (outlier_layer, rtn(2), "cpu"),
    "2-bit blocks, standard operators": (outlier_layer, rtn(2), "onnx"),
    "float16": (networks.mlp, "half_precision", "cpu"),
}
