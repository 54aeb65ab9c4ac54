"""Let Optuna choose each layer's bits, for two objectives: python optuna_search.py [OUT.onnx]"""

import re
import sys

import optuna

import nc_onnx
from nc_onnx import testing
from nc_onnx.tuning import Experiment

model, samples = testing.transformer(24)
experiment = Experiment(model, samples[:16], eval_data=samples[16:], tolerance=0.2)
layers = [layer.name for layer in experiment.build("gptq").report.layers]


def config_for(trial):
    config = nc_onnx.GPTQConfig()
    for name in layers:
        bits = trial.suggest_categorical(name, [2, 4, 8])
        config.set_local(f"{re.escape(name)}$", {"weight_bits": bits})
    return config


def objectives(trial):
    result = experiment.build(config_for(trial))  # rounds each layer once for each width
    return experiment.judge(result), result.report.quantized_bytes


optuna.logging.set_verbosity(optuna.logging.WARNING)
sampler = optuna.samplers.NSGAIISampler(population_size=8, seed=0)
study = optuna.create_study(directions=["minimize", "minimize"], sampler=sampler)
study.enqueue_trial(dict.fromkeys(layers, 8))
study.optimize(objectives, n_trials=32)

front = sorted(study.best_trials, key=lambda trial: trial.values[1])
for trial in front:
    print(f"{trial.values[1]:8,.0f} bytes, loss {trial.values[0]:.2g}: {trial.params}")
# A loss of 0.25 is an error of 16% in plain numbers, which is within the tolerance.
smallest = next(trial for trial in front if trial.values[0] < 0.25)
result = experiment.build(config_for(optuna.trial.FixedTrial(smallest.params)), verify=True)
result.save(sys.argv[1] if len(sys.argv) > 1 else "searched.onnx")
print(result.report)
