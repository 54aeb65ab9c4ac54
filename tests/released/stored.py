"""A file of each stored format, and its check. All of this runs in the folder of those files."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import nc_onnx
from tests.released.commands import command

#: A stored recipe may come out this much further from float than it did when it was frozen.
SLACK_DB = 3.0

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
released (float[N, 3, 16, 16] x) => (float[N, 10] y) {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, conv1_w, conv1_b)
    r1 = Relu(c1)
    c2 = Conv<strides = [2, 2]>(r1, conv2_w, conv2_b)
    r2 = Relu(c2)
    pool = GlobalAveragePool(r2)
    flat = Flatten(pool)
    fc1 = MatMul(flat, fc1_w)
    r3 = Relu(fc1)
    y = Gemm(r3, fc2_w, fc2_b)
}"""
NODES = ("conv1", "relu1", "conv2", "relu2", "pool", "flat", "fc1", "relu3", "fc2")
WEIGHTS = {
    "conv1_w": (8, 3, 3, 3),
    "conv1_b": (8,),
    "conv2_w": (16, 8, 3, 3),
    "conv2_b": (16,),
    "fc1_w": (16, 64),
    "fc2_w": (64, 10),
    "fc2_b": (10,),
}
JOBS = {
    "job.json": '{"version": 1, "target": "cpu", "models": [{"input": "model.onnx",\n'
    ' "output": "out/json.onnx", "data": "samples.npy", "method": "mse", "exclude": "fc2"}]}\n',
    "job.yaml": "version: 1\nmodels:\n  - input: model.onnx\n    output: out/yaml.onnx\n"
    "    data: samples.npy\n    recipe:\n      static_quant:\n        per_channel: false\n"
    "      mixed_precision:\n        layers: {fc1: fp32}\n",
    "job.toml": 'version = 1\nverify = false\n\n[batch]\ninput_dir = "mod*.onnx"\n'
    'output_dir = "out"\nrecipe = { rtn = { weight_bits = 8, weight_group_size = 16 } }\n',
}
FITTED = {"gptq": {"weight_bits": 8}}
TUNED = {"config": {"static_quant": {"per_channel": [False, True]}}, "tolerable_loss": 1e-4}


def read(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


def write(name, document):
    Path(name).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def lost(old, new, where=""):
    """The places where `new` lacks or changes something of `old`. It may hold more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for k in old for p in lost(old[k], new.get(k, ...), f"{where}/{k}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for i, item in enumerate(old) for p in lost(item, new[i], f"{where}/{i}")]
    return [] if old == new else [where or "/"]


def require_whole(old, new):
    places = lost(old, new)
    assert not places, f"{len(places)} value(s) lost or changed: {', '.join(places[:4])}"


def outputs(model):
    source = model if isinstance(model, str) else model.SerializeToString()
    options = onnxruntime.SessionOptions()
    # Without fusions, the result does not depend on the processor's integer kernels.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source, options)
    # One sample at a time, since some targets fix the size of a batch.
    rows = [session.run(None, {"x": row[None]})[0] for row in np.load("samples.npy")]
    return np.concatenate(rows).astype(np.float64)


def noise(model):
    wanted = outputs("model.onnx")
    return float(np.sum((outputs(model) - wanted) ** 2) / np.sum(wanted**2))


def score(path):
    return 1 - noise(path)


def counting(calls):
    """A score that notes its calls. A stored search only resumes with the code that scored it."""

    def counted(path):
        calls.append(path)
        return score(path)

    return counted


def summary(model):
    """What a quantized model must keep: its activations' scales, its types and its accuracy."""
    model = onnx.load(model) if isinstance(model, str) else model
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    pairs = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {
        "scales": sorted({float(constants[node.input[1]]) for node in pairs}),
        "weights": sorted(f"{a.size} {a.dtype}" for a in constants.values() if a.size >= 200),
        "sqnr_db": round(-10 * float(np.log10(noise(model))), 1),
    }


def require_like(model, old, *, same_scales=False):
    new = summary(model)
    assert new["weights"] == old["weights"], f"weights {new['weights']}, not {old['weights']}"
    is_close = new["sqnr_db"] >= old["sqnr_db"] - SLACK_DB
    assert is_close, f"the SQNR is {new['sqnr_db']} dB, and was {old['sqnr_db']}"
    if same_scales:
        np.testing.assert_allclose(new["scales"], old["scales"], rtol=1e-5, err_msg="scales")


def quantized(config, **options):
    return nc_onnx.quantize("model.onnx", config=config, verify=False, **options).model


def tune(eval_fn, **options):
    options = {**TUNED, "data": "samples.npy", "work_dir": "tuning", **options}
    return nc_onnx.tune("model.onnx", eval_fn=eval_fn, **options)


def job_output(name):
    shutil.rmtree("out", ignore_errors=True)
    command(f"job {name}")
    (output,) = Path("out").iterdir()
    return output.as_posix()


def write_stored_files():
    """Write a file of each format. Returns what is to be expected of each."""
    rng = np.random.default_rng(7)
    model = onnx.parser.parse_model(MODEL)
    for node, name in zip(model.graph.node, NODES, strict=True):
        node.name = name
    for name, shape in WEIGHTS.items():
        values = (0.2 * rng.standard_normal(shape)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "model.onnx")
    images = rng.standard_normal((6, 3, 16, 16)) + rng.standard_normal((6, 3, 1, 1))
    np.save("samples.npy", images.astype(np.float32))
    data = {"data": "samples.npy"}
    expected = {}

    static = nc_onnx.StaticQuantConfig(calibrate_method="mse").set_local("conv1$", "fp32")
    static.set_local(op_type="Gemm", config={"per_channel": False})
    (static + nc_onnx.GPTQConfig()).to_json_file("recipe.json")
    default = nc_onnx.quantize("model.onnx", **data).report.recipe
    nc_onnx.BaseConfig.from_dict(default).to_json_file("default.recipe.json")

    tuned = tune(counting([]), recipe_path="tuned.recipe.json")
    assert read("tuning/tuning.json")["rankings"], "the frozen search must have ranked layers"
    tuned.report.save("report.json")
    expected["report.json"] = {"sqnr_db": tuned.report.outputs[0].sqnr_db}
    for name in ("recipe.json", "default.recipe.json", "tuned.recipe.json"):
        expected[name] = summary(quantized(name, **data))

    nc_onnx.quantize("model.onnx", config=static, **data).statistics.save("statistics.json")
    recipe = static.to_recipe()
    again = quantized(recipe, statistics="statistics.json")
    expected["statistics.json"] = {"recipe": recipe, **summary(again)}

    adaptor = nc_onnx.ONNXRTAdaptor({"format": "qdq"})
    options = adaptor.query_fw_capability("model.onnx")["opwise"]
    choices = {"op": {node: listed[0] for node, listed in options.items()}}
    adapted = adaptor.quantize(choices, "model.onnx", [{"x": np.load("samples.npy")}])
    write("q_config.json", adapted.q_config)
    expected["q_config.json"] = summary(adapted.model)

    calibrated = nc_onnx.quantize("model.onnx", config="static_quant", **data)
    calibrated.save_scales("scales.json")
    expected["scales.json"] = summary(calibrated.model)
    expected["work_folder"] = summary(quantized(FITTED, work_dir="work_folder", **data))
    with nc_onnx.record("recording"):
        outputs("model.onnx")
    expected["recording"] = summary(quantized("static_quant", data="recording"))

    Path("app").mkdir()
    shutil.copy("model.onnx", "app")
    widths = {"rtn": {"weight_bits": [2, 8]}}
    nc_onnx.tune("app", "out", widths, recipe_path="folder.json", **data)
    expected["folder.json"] = summary("out/model.onnx")

    for name, text in JOBS.items():
        Path(name).write_text(text, encoding="utf-8")
        output = job_output(name)
        expected[name] = {"output": output, **summary(output)}
    shutil.rmtree("out")
    return expected


def check_recipe(name, expected):
    config = nc_onnx.BaseConfig.from_json_file(name)
    require_whole(unversioned(read(name)), config.to_recipe())
    require_like(quantized(name, data="samples.npy"), expected)


def check_folder(name, expected):
    nc_onnx.quantize("app", "out", name, data="samples.npy")
    require_like("out/model.onnx", expected)


def unversioned(document):
    """A newer release may write a higher version, as long as it reads this one."""
    return {key: value for key, value in document.items() if key != "version"}


def check_statistics(name, expected):
    nc_onnx.Statistics.load(name).save("again.json")
    require_whole(unversioned(read(name)), read("again.json"))
    require_like(quantized(expected["recipe"], statistics=name), expected, same_scales=True)


def check_report(name, expected):
    report = nc_onnx.Report.load(name)
    require_whole(unversioned(read(name)), report.to_dict(layer_errors=True))
    assert report.outputs[0].sqnr_db == expected["sqnr_db"], "the output's SQNR changed"
    assert "conv2" in report.to_html() and str(report), "it no longer renders"
    quantized(report.recipe, data="samples.npy")


def check_q_config(name, expected):
    recovered = nc_onnx.ONNXRTAdaptor().recover("model.onnx", read(name))
    require_like(recovered.model, expected, same_scales=True)


def check_scales(name, expected):
    result = nc_onnx.quantize("model.onnx", config={"static_quant": {"tensor_scales": name}})
    require_whole(read(name)["tensors"], result.scales)
    require_like(result.model, expected, same_scales=True)


def check_work_folder(name, expected):
    """The folder is a cache. A release may fit its weights again, but never misreads them."""
    stored = {file: file.read_bytes() for file in Path(name).iterdir()}
    require_like(quantized(FITTED, data="samples.npy", work_dir=name), expected)
    assert {file: file.read_bytes() for file in stored} == stored, "it changed the stored weights"


def check_recording(name, expected):
    require_like(quantized("static_quant", data=name), expected, same_scales=True)


def check_job(name, expected):
    output = job_output(name)
    assert output == expected["output"], f"it wrote {output}, not {expected['output']}"
    require_like(output, expected)


def check_tuning_state():
    state = read("tuning/tuning.json")
    calls = []

    def replay(search):
        for key in state["trials"]:
            search.run(json.loads(key))

    counted = counting(calls)
    result = tune(counted, strategy=replay)
    # The float model and the best one show whether the scoring function is still the same.
    assert len(calls) == 2, f"resuming repeated {len(calls)} stored evaluation(s)"
    # A trial that is built again has a new duration, even where its evaluation is spared.
    stored = [(trial["score"], trial["seconds"]) for trial in state["trials"].values()]
    found = [(trial.score, trial.seconds) for trial in result.trials]
    assert found == stored, "the stored trials were not recognised, and were built again"
    assert result.baseline == state["baseline"], "the stored baseline changed"
    assert abs(score(result.model) - result.best.score) < 1e-4, "it gave another model"
    assert tune(counted).goal_met == result.goal_met, "the original call ends differently"
    further = tune(counted, config="dynamic_quant", strategy="grid")
    assert further.trials[0].score is not None, "it does not go on to new trials"


def check_algorithm(name, fields):
    """A recipe that spells out every field of the algorithm, as stored recipes do."""
    assert callable(nc_onnx.algos_mapping[name]), "it is not callable"
    require_whole({name: fields}, nc_onnx.BaseConfig.from_dict({name: fields}).to_recipe())


def check_target(name):
    model = quantized("static_quant", data="samples.npy", target=name)
    assert noise(model) < 0.01, "the result is under 20 dB"
