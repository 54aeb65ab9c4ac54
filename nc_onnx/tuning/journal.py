"""The journal of a search: its finished trials, which a work folder keeps for a later run."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import as_config
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import (
    atomic_write,
    current_guard,
    make_private_folder,
    output_errors,
    read_text,
    upgraded,
)
from nc_onnx.graph.loading import load_model
from nc_onnx.graph.saving import save_model
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.tuning.recipes import key_of
from nc_onnx.tuning.runner import Entry
from nc_onnx.tuning.scorers import MODEL_FILE, Figures
from nc_onnx.tuning.speed import Timing

FORMAT_VERSION = 3
STATE_FILE = "tuning.json"
_OPTIONAL = ("origins", "safer", "figures", "timing", "too_large")
_ROLE = "tuning state"


def _plain(item: Any) -> dict[str, Any]:
    """A dataclass as JSON, without the empty fields that the format may leave out."""
    fields = dataclasses.asdict(item).items()
    return {key: value for key, value in fields if value or key not in _OPTIONAL}


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no named figures, and no timings.

    Its closeness came from the pooled SQNR, and so did its rankings' harm. Such scores cannot
    stand beside the judge's, so those trials run again.
    """
    outdated: dict[str, Any] = {"trials": {}, "rankings": {}}
    is_outdated = state["made_for"]["metric"] == "closeness"
    return {**state, "baseline_figures": {}, **(outdated if is_outdated else {})}


def _from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 ran without the options that change a model's interface or its forms.

    For a folder's file it does not say whether there was external data, and only its error says
    that a trial was too large to be scored. Its rankings have a field that nothing reads.
    """
    made_for = {**state["made_for"], "options": "", "external_data": None}
    trials = {
        key: {**entry, "too_large": entry["error"].startswith("Not evaluated")}
        for key, entry in state["trials"].items()
    }
    rankings = {
        key: [{k: v for k, v in layer.items() if k != "weight_only_8_bit"} for layer in ranking]
        for key, ranking in state["rankings"].items()
    }
    return {**state, "made_for": made_for, "scoring": {}, "trials": trials, "rankings": rankings}


def _entry(stored: dict[str, Any]) -> Entry:
    timing = stored.get("timing")
    figures = dict(stored.get("figures", {}))
    return Entry(**{**stored, "timing": timing and Timing(**timing), "figures": figures})


def _respelled(key: str) -> str:
    """A config's key, with the fields that its algorithms have gained since it was stored."""
    try:
        return key_of(as_config(json.loads(key)))
    except ConfigError:  # it names a plugin that is gone, so no trial will ask for it
        return key


class Journal:
    """Holds the baseline, the trials, the rankings, the statistics and the best model.

    Args:
        folder: The work folder. Without one, nothing is written.
        identity: All that a score depends on. A folder that was made for another is refused.
    """

    def __init__(self, folder: Path | None, identity: dict[str, str]) -> None:
        self._folder = folder
        self._identity = identity
        self.baseline: float | None = None
        self.baseline_figures: Figures = {}
        #: Hashes of what the scores came from. If one changes, the trials run again.
        self.scoring: dict[str, str] = {}
        #: By the JSON form of the config that was asked for.
        self.entries: dict[str, Entry] = {}
        self.rankings: dict[str, list[LayerSensitivity]] = {}
        self._statistics: dict[str, Statistics] = {}
        self._models: dict[str, ir.Model] = {}
        if folder is not None:
            current_guard().will_write(_ROLE, folder / STATE_FILE)
            make_private_folder(folder)
            if (folder / STATE_FILE).exists():
                self._load(folder / STATE_FILE)

    def refusal(self, differences: Iterable[str]) -> ConfigError:
        """The error for a work folder whose scores do not hold for this run."""
        return ConfigError(
            f"The work folder {self._folder} belongs to a run with different "
            f"{' and '.join(differences)}. Choose another folder, or empty this one."
        )

    def _load(self, path: Path) -> None:
        text = read_text(path, _ROLE)
        try:
            upgrades = [_from_version_1, _from_version_2]
            state = upgraded(json.loads(text), "a tuning state", DataError, upgrades)
            made_for = state["made_for"]
            other = [k for k, value in self._identity.items() if made_for[k] not in (value, None)]
            self.baseline = float(state["baseline"])
            self.baseline_figures = dict(state["baseline_figures"])
            self.scoring = dict(state["scoring"])
            self.entries = {
                _respelled(key): _entry(entry) for key, entry in state["trials"].items()
            }
            self.rankings = {
                json.dumps([_respelled(config), only]): [LayerSensitivity(**x) for x in ranking]
                for key, ranking in state["rankings"].items()
                for config, only in [json.loads(key)]
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{path} is not the state of a tuning run ({error!r}). Choose another work folder."
            ) from error
        if other:
            raise self.refusal(other)

    def save(self) -> None:
        if self._folder is not None:
            state = {
                "version": FORMAT_VERSION,
                "made_for": self._identity,
                "scoring": self.scoring,
                "baseline": self.baseline,
                "baseline_figures": self.baseline_figures,
                "trials": self.entries,
                "rankings": self.rankings,
            }
            text = json.dumps(state, default=_plain, allow_nan=False)
            atomic_write(self._folder / STATE_FILE, text + "\n")

    def statistics(self, scope: str) -> Statistics | None:
        path = self._folder and self._folder / f"statistics-{scope}.json"
        # Statistics without a finished trial may be left over from another run.
        if scope not in self._statistics and self.entries and path and path.exists():
            self._statistics[scope] = Statistics.load(path)
        return self._statistics.get(scope)

    def keep_statistics(self, scope: str, statistics: Statistics | None) -> None:
        if statistics and len(statistics) > len(self._statistics.get(scope, ())):
            self._statistics[scope] = statistics
            if self._folder is not None:
                statistics.save(self._folder / f"statistics-{scope}.json")

    def start(self, baseline: float, figures: Figures) -> None:
        """Begin a new run in this folder."""
        if self._folder is not None:
            with output_errors(self._folder):
                for stale in self._folder.glob(f"statistics-{'[0-9a-f]' * 16}.json"):
                    stale.unlink()
        self.baseline = baseline
        self.baseline_figures = figures
        self.save()

    def forget_trials(self) -> None:
        """Drop all scores, so that each trial runs again."""
        self.drop_models([entry.digest for entry in self.entries.values()])
        self.entries = {}
        self.rankings = {}

    def model(self, digest: str) -> ir.Model | None:
        """A trial's model, if it was kept."""
        if digest not in self._models and self._folder and self._model_path(digest).exists():
            self._models[digest] = load_model(self._model_path(digest), check_weights=False)
        return self._models.get(digest)

    def keep_model(self, digest: str, model: ir.Model) -> None:
        self._models[digest] = model
        if self._folder is not None:
            save_model(model, self._model_path(digest))

    def drop_models(self, digests: Iterable[str]) -> None:
        for digest in filter(None, digests):
            self._models.pop(digest, None)
            if self._folder is not None:
                shutil.rmtree(self._model_path(digest).parent, ignore_errors=True)

    def _model_path(self, digest: str) -> Path:
        assert self._folder is not None
        return self._folder / f"model-{digest[:16]}" / MODEL_FILE
