"""Tune a folder: one file after another, each with those before it already in place."""

from __future__ import annotations

import json
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.config import as_config
from nc_onnx.errors import ConfigError, NcOnnxWarning, NothingToQuantizeError
from nc_onnx.files import atomic_write, expanded, guarded
from nc_onnx.fitting.settings import Arguments, Settings
from nc_onnx.graph.loading import copy_model, load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.saving import save_model
from nc_onnx.ops.layers import find_layers
from nc_onnx.ops.roles import integer_weight_count
from nc_onnx.report.advice import add_warnings
from nc_onnx.run.chain import Chain
from nc_onnx.run.entry import run
from nc_onnx.run.feeding import share_out
from nc_onnx.run.folder import copy_files
from nc_onnx.run.folder_result import FolderResult
from nc_onnx.run.quantizing import quantize_part
from nc_onnx.run.reporting import all_warnings
from nc_onnx.run.result import PathLike, QuantizationResult
from nc_onnx.run.whole import Application
from nc_onnx.runtime.session import private_folder
from nc_onnx.tuning.goal import Trial
from nc_onnx.tuning.recipes import given_configs

#: `tune`, which is called again for each file.
Tune = Callable[..., Any]


class TunedFolder(FolderResult):
    """Has the attributes of a TuningResult. `config` maps each file's name to its config."""

    def __init__(self, result: FolderResult, tuned: Mapping[str, Any], is_joint: bool) -> None:
        """Scored together, the last file's best trial is the folder's. Otherwise the worst is."""
        vars(self).update(vars(result))
        report = self.report
        searches = list(tuned.values())
        worst = max(searches, key=lambda each: (not each.goal_met, each.best.loss))
        lead = searches[-1] if is_joint else worst
        self.goal_met = report.goal_met = lead.goal_met
        self.baseline = lead.baseline
        self.interrupted = False
        self.pareto = list[Trial]()
        self.best = replace(lead.best, recipe=report.recipe, bytes=report.quantized_bytes)
        self.trials = _in_one_list({name: search.trials for name, search in tuned.items()})
        self.config = {name: as_config(recipe) for name, recipe in report.recipe.items()}
        self.recipe_path: Path | None = None
        report.trials = _in_one_list({name: each.report.trials for name, each in tuned.items()})
        if not self.goal_met:
            report.warnings.insert(0, "The goal was not met. Each part says how near it came.")
        add_warnings(report)


def _in_one_list(trials: Mapping[str, list[Any]]) -> list[Any]:
    named = ((name, trial) for name, own in trials.items() for trial in own)
    return [
        replace(trial, number=number, description=f"{name}: {trial.description}")
        for number, (name, trial) in enumerate(named, 1)
    ]


def tune_folder(
    tune: Tune,
    arguments: Arguments,
    model: PathLike,
    output: PathLike | None,
    recipe_path: PathLike | None,
    data: Any,
    **given: Any,
) -> TunedFolder:
    """`given` has the other arguments of `tune`."""
    if output is not None and not recipe_path:
        recipe_path = f"{os.path.abspath(expanded(output))}.recipe.json"
    with guarded(recipe=recipe_path) as guard, private_folder() as scratch:
        app = Application(
            model, output, data, Settings([], arguments).runtime, Settings([], arguments).criteria
        )
        tuner = _Tuner(tune, app, arguments, given, scratch)
        if not tuner.waiting:
            raise NothingToQuantizeError("No model that the data reach has float weights to tune.")
        assembled = app.assemble([*tuner.others, *tuner.waiting], tuner.make, verify=True)
        result = TunedFolder(assembled, tuner.tuned, tuner.is_joint)
        if recipe_path is not None:
            with guard.writing("recipe", recipe_path):
                atomic_write(recipe_path, json.dumps(result.report.recipe, indent=2) + "\n")
            result.recipe_path = expanded(recipe_path)
    for message in all_warnings(result.report):
        warnings.warn(message, NcOnnxWarning, stacklevel=3)
    return result


def _has_float_layers(model: ir.Model) -> bool:
    normalize(model := copy_model(model))
    return sum(layer.size for layer in find_layers(model)) > integer_weight_count(model)


class _Tuner:
    """Files that work together are scored together, and the tolerable loss is shared out."""

    def __init__(
        self,
        tune: Tune,
        app: Application,
        arguments: Arguments,
        given: dict[str, Any],
        scratch: Path,
    ) -> None:
        self._tune = tune
        self._app = app
        self._arguments = arguments
        self._given = given
        if given["config"] is not None:  # it may be an iterator
            given["config"] = given_configs(given["config"])
        self._scored = app.feeding
        if given["eval_data"] is not None:
            self._scored = share_out(given["eval_data"], app.folder, app.models, app.runtime.plain)
        fed = {**app.feeding.samples, **self._scored.samples} or app.models
        self.waiting = app.largest_first(n for n in fed if _has_float_layers(app.models[n]))
        self.others = [name for name in app.models if name not in self.waiting]
        self.tuned: dict[str, Any] = {}
        self._count = len(self.waiting)
        self._spent_bytes = 0
        self._current = dict(app.models)
        self._stage = scratch / app.folder.path.name
        self._baseline = None
        self._chain = None
        self.is_joint = given["eval_fn"] is not None or self._scored.is_chained
        if self.is_joint and given["cluster"] is not None:
            raise ConfigError("A folder that is scored as a whole cannot be tuned on a cluster.")
        if given["eval_fn"] is not None:
            copy_files(app.folder, app.folder.files, self._stage)
        elif self.is_joint:
            if given["metric"] not in (None, "auto", "closeness") or not given["higher_is_better"]:
                raise ConfigError("A chain is scored by closeness to float, or by an eval_fn.")
            self._chain = Chain(self._scored, app.models, app.runtime, app.criteria)

    def make(self, name: str, output: Path | None) -> QuantizationResult:
        size = self._app.sources[name].size
        try:
            if name in self.others:
                auto = as_config("auto")
                result = quantize_part(run, self._app, name, output, auto, self._arguments, True)
            else:
                result = self.tuned[name] = self._search(name, output)
            size = result.report.quantized_bytes
            self._current[name] = result._model
        finally:
            self._spent_bytes += size
            self.waiting = [other for other in self.waiting if other != name]
        if self._given["eval_fn"] is not None:
            save_model(result._model, self._stage / name)
        return result

    def _search(self, name: str, output: Path | None) -> Any:
        app = self._app
        given = dict(self._given)
        path = self._app.folder.path / name
        given["data"] = app.feeding.samples.get(name)
        if self.is_joint:
            given["eval_fn"] = lambda candidate: self._score(name, Path(candidate))
            if self._chain is not None:
                given["metric"] = given["eval_data"] = None
            if given["tolerable_loss"] is not None:  # counted from the float folder's score
                given["tolerable_loss"] *= (self._count - len(self.waiting) + 1) / self._count
        elif given["eval_data"] is not None:
            given["eval_data"] = self._scored.samples.get(name)
        if given.get("output_kinds"):
            given["output_kinds"] = app.kinds_of(name)
        if given["max_bytes"] is not None:
            share = app.sources[name].size / sum(app.sources[n].size for n in self.waiting)
            given["max_bytes"] = max(1, int(share * (given["max_bytes"] - self._spent_bytes)))
        if given["time_budget"] is not None:
            given["time_budget"] /= self._count
        if given["work_dir"] is not None:
            given["work_dir"] = Path(given["work_dir"], name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NcOnnxWarning)  # the folder's report has them
            result = self._tune(path, None, **{**given, "external_data": None})
        if getattr(result, "interrupted", False):  # half a folder is no result
            raise KeyboardInterrupt
        if output is not None:
            wanted = self._arguments.external_data or bool(app.data_files[name])
            result.save(output, external_data=wanted or None)
        return result

    def _score(self, name: str, candidate: Path) -> Any:
        """The whole folder's, with `candidate` as this file. The float file gets the baseline."""
        is_float = candidate == self._app.folder.path / name
        if self._chain is not None:
            if is_float:
                return 1.0
            models = {**self._current, name: load_model(candidate, check_weights=False)}
            return 1 - max(verdict.loss for _, verdict in self._chain.verdicts(models))
        if is_float:
            if self._baseline is None:
                self._baseline = self._given["eval_fn"](str(self._app.folder.path))
            return self._baseline
        place = self._stage / name
        data = [shutil.copy(file, place.parent) for file in candidate.parent.glob("*.data")]
        try:
            shutil.copyfile(candidate, place)
            return self._given["eval_fn"](str(self._stage))
        finally:
            for file in data:
                Path(file).unlink()
