"""Public names, signatures and attributes. Additions and new defaults are no break."""

import contextlib
import dataclasses
import enum
import importlib
import importlib.metadata
import inspect

import nc_onnx

MODULES = (
    "nc_onnx",
    "nc_onnx.tuning",
    "nc_onnx.plugin",
    "nc_onnx.utility",
    "nc_onnx.compat.neural_compressor",
    "nc_onnx.compat.quark",
    "nc_onnx.compat.quantize_rs",
    "nc_onnx_algorithms",
)
#: Users are handed these and never build them, so their constructors may change.
HANDED_OUT = ("QuantizationResult", "TuningResult", "Search", "Context")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def plain(value):
    """A constant as JSON, or only its type."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return f"<{type(value).__name__}>"


def parameters(function):
    """[name, kind] for each public parameter, and a third item if it has a default."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else ["optional"])]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_") and p.name != "self"
    ]


def is_ours(item):
    return str(getattr(item, "__module__", "")).startswith("nc_onnx")


def is_function(item):
    return callable(item) and inspect.isroutine(item)


def describe_class(cls, public):
    own = [base for base in cls.__mro__ if is_ours(base)]
    members = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    bases = (b for b in cls.__mro__[1:-1] if b in public or b.__module__ == "builtins")
    entry = {"bases": [base.__name__ for base in bases]}
    if issubclass(cls, enum.Enum):
        entry["values"] = {name: plain(member) for name, member in cls.__members__.items()}
    elif cls.__name__ not in HANDED_OUT:
        with contextlib.suppress(ValueError):  # an exception with no constructor of its own
            entry["parameters"] = parameters(cls)
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    entry["fields"] = [name for name in fields if not name.startswith("_")]
    methods = [name for name in members if is_function(getattr(cls, name, None))]
    entry["methods"] = {name: parameters(getattr(cls, name)) for name in methods}
    taken = {*methods, *fields, *entry.get("values", ())}
    entry["attributes"] = [name for name in members if name not in taken]
    return entry


def public_names():
    """{"module.name": object}. Config classes are attributes of nc_onnx but not in its __all__."""
    configs = [cls for cls in nc_onnx.registered_configs().values() if is_ours(cls)]
    extra = [n for cls in configs for n in (cls.__name__, *vars(cls).get("aliases", ()))]
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted({*module.__all__, *(extra if module is nc_onnx else ())}):
            found[f"{module.__name__}.{name}"] = getattr(module, name)
    return found


def describe_names():
    names, first, described = public_names(), {}, {}
    classes = [item for item in names.values() if inspect.isclass(item)]
    for name, item in names.items():
        is_code = inspect.isclass(item) or is_function(item)
        if is_code and first.setdefault(id(item), name) != name:
            described[name] = {"as": first[id(item)]}
        elif inspect.isclass(item):
            described[name] = describe_class(item, classes)
        else:
            described[name] = {"parameters": parameters(item)} if is_code else {}
    return described


def signature_breaks(label, old, function):
    """Each way in which a call that was accepted is accepted no longer."""
    new = parameters(function)
    by_name, kinds = {p[0]: p for p in new}, {p[1] for p in new}
    order = [p[0] for p in new if p[1] in POSITIONAL]
    for index, (name, kind, *default) in enumerate(old):
        now = by_name.get(name)
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"{label} no longer takes *{name}"
        elif now is None:
            if kind != "KEYWORD_ONLY" or "VAR_KEYWORD" not in kinds:
                yield f"{label} lost the parameter {name}"
        elif kind in POSITIONAL and order[index : index + 1] != [name]:
            yield f"{label}: {name} is no longer positional argument {index + 1}"
        elif kind in BY_KEYWORD and now[1] not in BY_KEYWORD:
            yield f"{label}: {name} can no longer be given by name"
        elif default and not now[2:]:
            yield f"{label}: {name} lost its default"
    for name, kind, *default in new:
        if not default and not kind.startswith("VAR_") and name not in {p[0] for p in old}:
            yield f"{label} has a new required parameter {name}"


def name_breaks(names):
    for label, entry in names.items():
        module, _, name = label.rpartition(".")
        try:
            item = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            yield f"{label} is gone ({error})"
            continue
        yield from item_breaks(label, item, names[entry["as"]] if "as" in entry else entry)


def item_breaks(label, item, entry):
    if "parameters" in entry:
        yield from signature_breaks(label, entry["parameters"], item)
    if "bases" not in entry:
        return
    if not inspect.isclass(item):
        yield f"{label} is no longer a class"
        return
    for base in set(entry["bases"]) - {base.__name__ for base in item.__mro__}:
        yield f"{label} no longer derives from {base}"
    for name, value in entry.get("values", {}).items():
        if plain(getattr(item, name, None)) != value:
            yield f"{label}.{name} is no longer {value!r}"
    fields = {f.name for f in dataclasses.fields(item)} if dataclasses.is_dataclass(item) else ()
    for name in (*entry["fields"], *entry["attributes"], *entry["methods"]):
        if name not in fields and not hasattr(item, name):
            yield f"{label}.{name} is gone"
        elif name in entry["methods"]:
            method = getattr(item, name)
            yield from signature_breaks(f"{label}.{name}", entry["methods"][name], method)


def live_attributes():
    """The public attributes that instances have, which their classes do not show."""
    from nc_onnx.plugin import Stage, register_stage

    seen = []
    register_stage("released_probe", Stage.CORRECT)(lambda context, config: seen.append(context))
    try:
        recipe = {"static_quant": {}, "released_probe": {}}
        result = nc_onnx.quantize("model.onnx", config=recipe, data="samples.npy")
    finally:
        del nc_onnx.algos_mapping["released_probe"]
    tuned = nc_onnx.tune(
        "model.onnx", data="samples.npy", strategy=lambda s: (seen.append(s), s.run("rtn"))
    )
    report, model = result.report, nc_onnx.ONNXModel("model.onnx")
    objects = {
        "QuantizationResult": result,
        "TuningResult": tuned,
        "Context": seen[0],
        "Search": seen[1],
        "report.outputs[0]": report.outputs[0],
        "report.layers[0]": report.layers[0],
        "report.layer_errors[0]": report.layer_errors[0],
        "report.trials[0]": tuned.report.trials[0],
        "ONNXModel": model,
        "ONNXRTAugment": nc_onnx.ONNXRTAugment(model, None, ["Conv"]),
        "Quantizer": nc_onnx.Quantizer(model, {}, "qdq", True, {}, []),
        "ONNXRTAdaptor": nc_onnx.ONNXRTAdaptor(),
    }
    return {label: [n for n in dir(item) if n[0] != "_"] for label, item in objects.items()}
