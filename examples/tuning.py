"""Tune to an accuracy goal. Writes tuned.onnx, its recipe and a report to the current folder."""

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

import nc_onnx

rng = np.random.default_rng(0)


def make_classifier() -> onnx.ModelProto:
    """Six layers. One input channel of layer3 is 300 times larger than the others."""
    nodes, weights, x = [], [], "x"
    for index in range(6):
        name, weight = f"layer{index}", rng.normal(0, 0.125, (64, 64))
        if index == 3:
            scales = np.array([300.0] + [1.0] * 63)
            weights.append(from_array(scales.astype(np.float32), "scales"))
            nodes.append(make_node("Mul", [x, "scales"], ["scaled"], "scale"))
            x, weight = "scaled", weight / scales[:, None]
        weights.append(from_array(weight.astype(np.float32), f"{name}_weight"))
        nodes.append(make_node("MatMul", [x, f"{name}_weight"], [x := f"{name}_out"], name))
    ends = [[make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", 64])] for n in ("x", x)]
    graph = make_graph(nodes, "classifier", *ends, weights)
    return make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8)


def predict(model: str | bytes) -> np.ndarray:
    return onnxruntime.InferenceSession(model).run(None, {"x": test_set})[0].argmax(-1)


model = make_classifier()
calibration_set, test_set = rng.normal(size=(2, 512, 64)).astype(np.float32)
labels = predict(model.SerializeToString())

result = nc_onnx.tune(
    model,
    "tuned.onnx",
    nc_onnx.StaticQuantConfig(per_channel=[False, True]),
    data=np.split(calibration_set, 8),
    eval_fn=lambda path: np.mean(predict(path) == labels),
    tolerable_loss=0.15,
)
for trial in result.trials:
    print(f"{trial.number}. {trial.description}: {trial.error or trial.score}")
print("Goal met:", result.goal_met)
print("Raised:", ", ".join(result.report.raised_layers))
result.report.save("tuned.html")
