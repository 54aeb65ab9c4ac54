"""Tune to an accuracy goal. Writes tuned.onnx, its recipe and a report to the current folder."""

import numpy as np
import onnxruntime
from _network import classifier

import nc_onnx


def predict(model: str | bytes) -> np.ndarray:
    return onnxruntime.InferenceSession(model).run(None, {"x": test_set})[0].argmax(-1)


rng = np.random.default_rng(0)
model = classifier(rng)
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
print("At higher precision:", ", ".join(result.report.raised_layers))
result.report.save("tuned.html")
