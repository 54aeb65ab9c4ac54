"""Drive ONNXRTAdaptor from a tuning loop of your own. Writes best_model.onnx here."""

import numpy as np
from _network import classifier

import nc_onnx


class Agreement:
    """How often the top class is the float model's."""

    compare_label = False

    def reset(self) -> None:
        self.hits = []

    def update(self, predictions: list[np.ndarray], reference: list[np.ndarray]) -> None:
        self.hits.extend(predictions[0].argmax(-1) == reference[0].argmax(-1))

    def result(self) -> float:
        return float(np.mean(self.hits))


rng = np.random.default_rng(0)
model = classifier(rng)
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
        print("At higher precision:", in_float[0] if in_float else "nothing")
        break
else:
    raise SystemExit("No candidate met the goal.")
