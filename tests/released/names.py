"""The names, signatures and attributes that the manual shows, and the checks that they still work.

Only what the manual shows is promised. Additions and new defaults are no break.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import re

import nc_onnx

MODULES = (
    "nc_onnx",
    "nc_onnx.tuning",
    "nc_onnx.plugin",
    "nc_onnx.testing",
    "nc_onnx.utility",
    "nc_onnx.compat.onnxruntime",
    "nc_onnx.compat.neural_compressor",
    "nc_onnx.compat.quark",
    "nc_onnx.compat.quantize_rs",
    "nc_onnx_algorithms",
)
#: Users are handed these and never build them, so their constructors may change.
HANDED_OUT = ("QuantizationResult", "TuningResult", "Search", "Context")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
#: Stands for a parameter whose position is promised, but not its name.
UNNAMED = "_"

#: How the manual refers to the instances of `live_attributes` whose label is no class's name.
SHOWN_AS = {
    "report.outputs[0]": "outputs",
    "report.layers[0]": "layers",
    "report.layer_errors[0]": "layer_errors",
    "report.trials[0]": "trials",
    "QuantizationResult": "result",
    "Context": "context",
    "Search": "search",
}


class Manual:
    """The code that a release's manual shows: each page's code blocks and code spans."""

    def __init__(self, repository):
        self.pages = {}
        for page in (repository / "README.md", *sorted((repository / "docs").glob("*.md"))):
            if page.name != "contributing.md":  # It describes internals.
                self.pages[page.name] = page.read_text(encoding="utf-8")

    def code_beside(self, owner):
        """The code of the pages whose code names `owner`. It is empty if no page does."""
        found = []
        for text in self.pages.values():
            code = " ".join(re.findall(r"^```.*?^```|`[^`]+`", text, re.M | re.S))
            code = re.sub(r"(\w+)\(s\)", r"\1 \1s", code)  # `add_node(s)` stands for two names.
            if shows(code, owner):
                found.append(code)
        return " ".join(found)


def shows(code, name):
    return re.search(rf"\b{re.escape(name)}\b", code) is not None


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
    extra = [cls.__name__ for cls in configs]
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted({*module.__all__, *(extra if module is nc_onnx else ())}):
            found[f"{module.__name__}.{name}"] = getattr(module, name)
    return found


def describe_names():
    names = public_names()
    first = {}
    described = {}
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


def documented_parameters(listed, name, code):
    """The part of a signature that `code` shows, or None if it shows no call of `name`.

    A parameter that the manual passes but never names keeps its position, and may be renamed.
    """
    if not re.search(rf"\b{name}\(", code):
        return None
    kept = []
    for parameter, kind, *default in listed:
        if kind.startswith("VAR_") or shows(code, parameter):
            kept.append([parameter, kind, *default])
        elif kind in POSITIONAL:
            kept.append([UNNAMED, "POSITIONAL_ONLY", *default])
    positional = [entry for entry in kept if entry[1] in POSITIONAL]
    others = kept[len(positional) :]
    while positional and positional[-1] == [UNNAMED, "POSITIONAL_ONLY", "optional"]:
        positional.pop()
    return positional + others


def documented_entry(entry, name, code):
    """The description of one function or class, without what `code` does not show."""
    kept = {}
    if "parameters" in entry:
        signature = documented_parameters(entry["parameters"], name, code)
        if signature is not None:
            kept["parameters"] = signature
    if "bases" not in entry:
        return kept
    kept["bases"] = [base for base in entry["bases"] if shows(code, base)]
    if "values" in entry:
        values = entry["values"].items()
        kept["values"] = {k: v for k, v in values if shows(code, k) or shows(code, str(v))}
    for section in ("fields", "attributes"):
        kept[section] = [member for member in entry[section] if shows(code, member)]
    kept["methods"] = {}
    for method, listed in entry["methods"].items():
        signature = documented_parameters(listed, method, code)
        if signature is not None:
            kept["methods"][method] = signature
        elif shows(code, method):
            kept["attributes"].append(method)
    return kept


def documented_names(described, manual):
    """The part of `describe_names()` that the manual shows."""
    kept = {}
    for label, entry in described.items():
        name = label.rpartition(".")[2]
        code = manual.code_beside(name)
        if not code:
            continue
        if entry.get("as") in kept:
            kept[label] = entry
        else:
            kept[label] = documented_entry(described.get(entry.get("as"), entry), name, code)
    return kept


def documented_attributes(attributes, manual):
    """The part of `live_attributes()` that the manual shows."""
    kept = {}
    for label, members in attributes.items():
        code = manual.code_beside(SHOWN_AS.get(label, label))
        kept[label] = [member for member in members if shows(code, member)]
    return kept


def signature_breaks(label, old, function):
    """Each way in which a call that was accepted is accepted no longer."""
    new = parameters(function)
    by_name = {p[0]: p for p in new}
    kinds = {p[1] for p in new}
    order = [p[0] for p in new if p[1] in POSITIONAL]
    known = set()
    for index, (name, kind, *default) in enumerate(old):
        if name == UNNAMED and index < len(order):
            name = order[index]
        known.add(name)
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
        if not default and not kind.startswith("VAR_") and name not in known:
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
    report = result.report
    model = nc_onnx.ONNXModel("model.onnx")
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
