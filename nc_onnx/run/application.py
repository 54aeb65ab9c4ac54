"""An application: the user's models and data, read and checked. Every entry point starts here."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from nc_onnx.config import BaseConfig, ConfigLike, as_config
from nc_onnx.data import declines_data
from nc_onnx.errors import ConfigError, NcOnnxError, naming
from nc_onnx.files import DOCUMENT_SUFFIXES, atomic_write, current_guard, read_document, upgraded
from nc_onnx.fitting.garbage import collector_paused
from nc_onnx.fitting.settings import Arguments, Settings, Siblings
from nc_onnx.fitting.stages import check_model
from nc_onnx.fitting.work_folder import WorkFolder
from nc_onnx.graph.axes import free_axes
from nc_onnx.graph.loading import ModelSource
from nc_onnx.graph.model import ONNXModel, read_any
from nc_onnx.graph.source import Source
from nc_onnx.graph.values import name_of
from nc_onnx.hub import is_address
from nc_onnx.interface.next_token import next_token_of
from nc_onnx.progress import announce
from nc_onnx.run.feeding import Feeding, by_file, is_model_name, share_out, written_by
from nc_onnx.run.folder import PathLike, is_folder, read_folder
from nc_onnx.run.folder_output import check_output
from nc_onnx.run.layout import Layout, plan_layout
from nc_onnx.run.opening import Opened
from nc_onnx.run.run import Run
from nc_onnx.run.variants import without_variants

#: The name of a model that was given by itself, and not in a folder.
ALONE = ""
#: One config for all models, or one for each file of a folder. None means the default recipe.
Configs = BaseConfig | Mapping[str, BaseConfig] | None
_FOLDER_RECIPE_VERSION = 1


@dataclass(frozen=True)
class Application:
    """The models that are quantized, tuned or compared together. A file is a folder of one."""

    #: A run for each model, by its file's name within the folder, or `ALONE`.
    runs: dict[str, Run]
    feeding: Feeding
    #: The same for `eval_data`, if that was given.
    eval_feeding: Feeding | None
    #: What goes into the output folder. None for a single file.
    layout: Layout | None

    @classmethod
    def open(
        cls,
        model: ModelSource | ONNXModel,
        arguments: Arguments,
        *,
        configs: Configs = None,
        data: Any = None,
        eval_data: Any = None,
        output: PathLike | None = None,
        work_dir: PathLike | None = None,
        writes_text: bool = False,
    ) -> Application:
        """Read the models and the data, and refuse whatever is wrong before any long work.

        Args:
            model: A file, a folder, an address on the Hub or a model in memory. It is not changed.
            arguments: The caller's arguments.
            configs: They may change a model's interface, and say how to read its samples.
            data: Samples for calibration and verification, in any form.
            eval_data: Other samples, to score models on.
            output: Where the result will be saved, if anywhere.
            work_dir: A tuning run's work folder, which may lie in the input or the output.
            writes_text: Whether a language model writes its own text if it is given no data.
        """
        if output is not None and not isinstance(output, str | os.PathLike):
            raise ConfigError(f"output must be a path, not {output!r}. Pass a config as config=.")
        if is_address(model):
            _check_download(model, arguments, output)
        folder = None
        if is_folder(model):
            folder = without_variants(read_folder(model), [data, eval_data, configs])
        names = folder.models if folder else [ALONE]
        parts = {name: config_for(configs, name).parts for name in names}
        settings = {name: Settings(parts[name], arguments) for name in names}
        may_write = writes_text and not declines_data(data)
        data = data_source([part for own in parts.values() for part in own], data)
        writes_text = may_write and data is None
        if folder is None and output is not None:
            current_guard().will_write("model", output)
        if arguments.work_dir is not None:
            WorkFolder(arguments.work_dir)

        announce("Loading the model")
        loaded = {}
        for name in names:
            with about(name), collector_paused():
                loaded[name] = read_any(folder.path / name if folder else model)
        layout = None
        if folder is not None:
            work_dir = work_dir or arguments.work_dir
            target = settings[names[0]].target.name
            layout = plan_layout(folder, loaded, [data, eval_data], work_dir, target)
            if output is not None:
                check_output(output, layout)

        siblings = _siblings(loaded, settings) if len(names) > 1 else None
        runs = {}
        opened = {}
        for name, (original, source) in loaded.items():
            with about(name):
                opened[name] = Opened.of(original, source, settings[name])
            runs[name] = Run(
                opened[name].reference,
                source,
                arguments,
                siblings=siblings,
                keeps_external_data=folder is not None and len(source.files) > 1,
                is_converted=opened[name].reference is not original,
            )
            # This also checks the stated kinds against the outputs.
            own_settings = runs[name].settings(*parts[name])
            with about(name):
                check_model(runs[name].model, own_settings, parts[name])
        place = folder.path if folder else None
        feeding = written_by(opened) if writes_text else share_out(data, opened, place)
        eval_feeding = None if eval_data is None else share_out(eval_data, opened, place)
        for name, run in runs.items():
            eval_samples = eval_feeding.samples.get(name) if eval_feeding else None
            runs[name] = replace(run, samples=feeding.samples.get(name), eval_samples=eval_samples)
        return cls(runs, feeding, eval_feeding, layout)

    @property
    def evidence(self) -> Feeding:
        """What verification goes by: the data, unless only `eval_data` shows how the models run."""
        other = self.eval_feeding
        if other is None:
            return self.feeding
        shows_more = not self.feeding.samples or (other.is_chained and not self.feeding.is_chained)
        return other if shows_more else self.feeding

    def require_samples_to_judge(self) -> None:
        """Refuse an `agreement_fn` that would have no samples to be called on."""
        for run in self.runs.values():
            run.settings().criteria.check_samples(self.evidence.samples or None)

    def only_run(self, caller: str) -> Run:
        """The run of the one model, for a `caller` that cannot work on several."""
        if len(self.runs) > 1:
            raise ConfigError(f"{caller} takes one model, and the folder has several. Give a file.")
        return next(iter(self.runs.values()))

    def largest_first(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: -self.runs[name].source.size)


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    """Put the name of a folder's file in front of any error of ours that the block raises."""
    try:
        yield
    except NcOnnxError as error:
        if name != ALONE:
            error.args = (f"{name}: {error}",)
        raise


def read_configs(config: ConfigLike | None, model: object) -> Configs:
    """The user's `config`, which for a folder may be a mapping from its files, or a file of one."""
    if config is None:
        return None
    if not is_folder(model):
        return as_config(config)
    document: Any = config
    if isinstance(config, str | os.PathLike) and str(config).lower().endswith(DOCUMENT_SUFFIXES):
        with naming(os.fspath(config), ConfigError):
            document = read_document(config)
    if isinstance(document, Mapping) and any(map(is_model_name, document)):
        # Users write such mappings by hand, so the version is optional, as in any recipe.
        versioned = {"version": _FOLDER_RECIPE_VERSION, **document}
        document = upgraded(versioned, "a folder's recipe", ConfigError)
    named = by_file(document, read_folder(model).models)
    if named is None:
        return as_config(config)
    return {name: as_config(each) for name, each in named.items()}


def write_configs(path: PathLike, recipes: Mapping[str, Any]) -> None:
    """Save a folder's recipe, which has one for each file, as `read_configs` reads it."""
    document = {"version": _FOLDER_RECIPE_VERSION, **recipes}
    atomic_write(path, json.dumps(document, indent=2) + "\n")


def config_for(configs: Configs, name: str) -> BaseConfig:
    """The config of one model. A file that a mapping leaves out gets the default recipe."""
    own = configs.get(name) if isinstance(configs, Mapping) else configs
    return as_config("auto") if own is None else own


def data_source(configs: Collection[BaseConfig], data: Any) -> Any:
    """The samples that the argument or a config gives, still unread, or None."""
    data = None if declines_data(data) else data
    readers = [getattr(config, "calibration_data_reader", None) for config in configs]
    sources = {id(source): source for source in (data, *readers) if source is not None}
    if len(sources) > 1:
        raise ConfigError(
            "Samples are given more than once, as data= or calibration_data_reader. Give one."
        )
    return next(iter(sources.values()), None)


def _check_download(address: str, arguments: Arguments, output: PathLike | None) -> None:
    """Refuse, before a model is fetched from the Hub, the arguments that cannot go with that."""
    if arguments.in_memory:
        raise ConfigError(
            f"{address} is downloaded to the Hub's cache on disk, which in_memory forbids. "
            "Drop in_memory, or give a local copy."
        )
    if is_folder(address) and output is not None and os.fspath(output).lower().endswith(".onnx"):
        raise ConfigError(
            f"{address} is a folder, so its result is one too, and {os.fspath(output)} names a "
            "file. Name a folder, or give one file of the repository: hf://ORG/NAME/FILE.onnx."
        )


def _siblings(
    loaded: Mapping[str, tuple[ir.Model, Source]], settings: Mapping[str, Settings]
) -> Siblings:
    """Collect the names in a folder's models, and leave each model only its own `axes`."""
    models = {name: model for name, (model, _) in loaded.items()}
    if any(own.criteria.function for own in settings.values()):
        raise ConfigError(
            "agreement_fn takes one model's outputs, and the folder has several models. State "
            "output_kinds, or tune the folder with an eval_fn."
        )
    free = {name: set(free_axes(model)) for name, model in models.items()}
    known = set[str]().union(*free.values())
    for name, own in settings.items():
        # An axis that no model has stays, and is then refused.
        own.axes = {a: size for a, size in own.axes.items() if a in free[name] or a not in known}
    nodes = (node for model in models.values() for node in model.graph.all_nodes())
    outputs = (value for model in models.values() for value in model.graph.outputs)
    types = {node.name: node.op_type for node in nodes if node.name}
    operators = ({node.op_type for node in model.graph.all_nodes()} for model in models.values())
    models_with = Counter(op_type for own in operators for op_type in own)
    predict_tokens = any(map(next_token_of, models.values()))
    return Siblings(types, frozenset(map(name_of, outputs)), models_with, predict_tokens)
