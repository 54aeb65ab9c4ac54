"""The operator types that onnxruntime quantizes by default, in each of its modes.

Scripts read only the keys. The values there are onnxruntime's own classes, and None here.
"""

__all__ = ["IntegerOpsRegistry", "QDQRegistry", "QLinearOpsRegistry"]

_BOTH_MODES = ("Gather", "Transpose", "EmbedLayerNormalization")
_STATIC = (
    *("Conv", "Gemm", "MatMul", "Relu", "Clip", "MaxPool", "AveragePool", "Resize", "Pad"),
    *("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Split", "Where"),
)
_OPERATORS_ONLY = (
    *("Add", "Mul", "LeakyRelu", "Sigmoid", "Softmax"),
    *("ArgMax", "GlobalAveragePool", "Concat"),
)
_PAIRS_ONLY = (
    *("ConvTranspose", "Transpose", "Slice", "Gather", "GatherElements", "TopK", "CumSum"),
    *("InstanceNormalization", "LayerNormalization", "BatchNormalization"),
)

IntegerOpsRegistry = dict.fromkeys(("Conv", "MatMul", "Attention", "LSTM", *_BOTH_MODES))
QLinearOpsRegistry = dict.fromkeys((*_STATIC, *_OPERATORS_ONLY, *_BOTH_MODES))
QDQRegistry = dict.fromkeys((*_STATIC, *_PAIRS_ONLY))
