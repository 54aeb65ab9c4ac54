"""Drive ONNXRTAdaptor from a tuning loop of your own. Writes best_model.onnx here."""

import numpy as np
import onnx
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


class Agreement:
    """How often the top class is the float model's."""

    compare_label = False

    def reset(self) -> None:
        self.hits = []

    def update(self, predictions: list[np.ndarray], reference: list[np.ndarray]) -> None:
        self.hits.extend(predictions[0].argmax(-1) == reference[0].argmax(-1))

    def result(self) -> float:
        return float(np.mean(self.hits))


model = make_classifier()
loader = [(batch, None) for batch in rng.normal(size=(8, 64, 64)).astype(np.float32)]
adaptor = nc_onnx.ONNXRTAdaptor({"approach": "post_training_dynamic_quant"})
options = adaptor.query_fw_capability(model)["opwise"]
baseline = adaptor.evaluate(model, loader, metrics=[Agreement()], fp32_baseline=True)

# Quantize everything, and then leave one node at a time in float, its last option.
for in_float in [None, *reversed(options)]:
    choices = {node: listed[-1 if node == in_float else 0] for node, listed in options.items()}
    candidate = adaptor.quantize({"op": choices}, model, loader)
    score = adaptor.evaluate(candidate, loader, metrics=[Agreement()])
    print(f"In float: {in_float}. Agreement: {score:.3f}")
    if score >= 0.85 * baseline:
        adaptor.save(candidate, ".")
        print("Raised:", in_float[0] if in_float else "nothing")
        break
else:
    raise SystemExit("No candidate met the goal.")
