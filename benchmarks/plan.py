"""The list of all jobs: the main figures first, and what each result depends on."""

from __future__ import annotations

from benchmarks import setting
from benchmarks.models import COMMON, FOLDERS, MODELS, WIDE
from benchmarks.recipes import OURS, RECIPES
from benchmarks.results import SOURCE, Job
from benchmarks.setting import Folders
from benchmarks.targets import TARGETS

#: Stands for the float model where a recipe's name would.
FLOAT = "float"
#: Raise a step's number when a change of the benchmark's code changes what that step measures.
REVISIONS = {
    "answer": 1,
    "make": 1,
    "float_pass": 1,
    "score": 1,
    "speed": 2,
    "threads": 1,
    "long": 2,
    "verdict": 1,
    "target": 2,
    "scaling": 1,
    "releases": 1,
}
#: The steps of `make benchmark-targets`.
TARGET_STEPS = ("target", "releases")

#: Our recipes that are set against the peers. A model's first one is what users get by default.
OUR_ROWS = {
    **dict.fromkeys([*COMMON, *WIDE], ("default",)),
    "minilm": ("default", "skip-padding"),
    "genai": (
        "default",
        "no-data",
        "int8-cache",
        "6.27-bits",
        "5.46-bits",
        "last-logits",
        "data-none",
    ),
    "whisper": ("recorded", "no-data"),
    "t5": ("recorded",),
}
#: Our recipes that only give the verdict good and bad models to tell apart.
TRIAL_ROWS = {
    **dict.fromkeys(WIDE, ("rtn8", "rtn4")),
    **dict.fromkeys([*COMMON, "smollm2"], ("static", "rtn2")),
}
#: The title and the two sizes of each case of scaling.py.
SCALING = {
    "nodes-default": ("Nodes, with the default", 500, 5000),
    "nodes": ("Nodes, with `static_quant`", 500, 5000),
    "samples": ("Samples, with the default", 100, 1000),
}


def baseline(step: str, model: str, recipe: str) -> str:
    """Return the recipe that a step times `recipe` against."""
    peers = MODELS[model].peers
    if step == "long":
        return OUR_ROWS[model][0]
    if step == "target":
        return next((each for each in peers if RECIPES[each].tool == TARGETS[recipe].rival), FLOAT)
    return FLOAT if recipe == peers[0] else peers[0]


def judged_peers(model: str) -> list[str]:
    """Return the peers whose models `compare` judges: the last of onnxruntime's, and NNCF's."""
    peers = [each for each in MODELS[model].peers if RECIPES[each].tool in ("onnxruntime", "NNCF")]
    return peers[-2:]


class _Plan:
    def __init__(self, folders: Folders) -> None:
        self.folders = folders
        self.source = setting.source_hash()
        self.jobs: dict[str, Job] = {}

    def _depends(self, step: str, model: str, recipe: str) -> dict[str, str]:
        packages = ["onnxruntime"]
        packages += ["onnxruntime-genai"] * (model == "genai")
        packages += [TARGETS[recipe].package] if step == "target" else []
        depends = {package: setting.version(self.folders, package) for package in packages}
        depends |= {"processor": setting.processor(), "revision": str(REVISIONS[step])}
        if model in MODELS:
            depends["model"] = setting.fingerprint(self.folders.zoo / MODELS[model].source)
            depends["data"] = setting.fingerprint(self.folders.data)
        if step == "make":
            made = RECIPES[recipe]
            depends["options"] = repr(made.options)
            for package in made.packages:
                depends[package] = setting.version(self.folders, package, made.environment)
        is_ours = recipe in RECIPES and RECIPES[recipe].tool == OURS
        # The float pass is timed again with our rows, so that both meet the same load.
        if is_ours or step in ("float_pass", "verdict", "scaling", "releases"):
            depends[SOURCE] = self.source
        return depends

    def add(self, step: str, model: str, recipe: str) -> str:
        """Add a job unless it is there, after those that it needs. Return its name."""
        needs = []
        if model in MODELS and step not in ("answer", "make", "float_pass"):
            made = [recipe]
            if step not in ("score", "verdict"):
                made.append(baseline(step, model, recipe))
            needs.append(self.add("answer", model, FLOAT))
            needs += [self.add("make", model, each) for each in made if each != FLOAT]
        depends = self._depends(step, model, recipe)
        job = Job(step, model, recipe, depends, tuple(needs), runs_alone=step == "threads")
        return self.jobs.setdefault(job.name, job).name

    def add_row(self, model: str, recipe: str) -> None:
        self.add("score", model, recipe)
        self.add("speed", model, recipe)

    def add_models(self, models: list[str]) -> None:
        for model in models:
            for recipe in (MODELS[model].peers[0], *OUR_ROWS[model]):
                self.add_row(model, recipe)
            if model in WIDE:
                self.add("float_pass", model, FLOAT)

    def add_verdicts(self, models: list[str]) -> None:
        for model in models:
            for recipe in (*judged_peers(model), *TRIAL_ROWS[model]):
                self.add("score", model, recipe)
                self.add("verdict", model, recipe)


def all_jobs(folders: Folders) -> list[Job]:
    plan = _Plan(folders)
    plan.add_models([*COMMON, *WIDE])
    for model in COMMON:
        for recipe in OUR_ROWS[model]:
            plan.add("threads", model, recipe)
    plan.add_models(["genai", *FOLDERS])
    plan.add("long", "genai", "int8-cache")
    for case, (_, *sizes) in SCALING.items():
        for size in sizes:
            plan.add("scaling", case, str(size))
    plan.add_verdicts(list(TRIAL_ROWS))
    for model in COMMON:
        for recipe in MODELS[model].peers:
            plan.add_row(model, recipe)
    for name, target in TARGETS.items():
        for model in target.models:
            plan.add("target", model, name)
    plan.add("releases", "all", "all")
    return list(plan.jobs.values())
