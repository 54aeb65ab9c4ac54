"""The work folder: what a run has finished, so that a later run can take it up."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nc_onnx.calibration.statistics import Statistics
from nc_onnx.config import as_config
from nc_onnx.errors import ConfigError, DataError
from nc_onnx.files import atomic_write, current_guard, output_errors, read_text, upgraded
from nc_onnx.precision.ranking import LayerSensitivity
from nc_onnx.tuning.metrics import Figures
from nc_onnx.tuning.recipes import key_of
from nc_onnx.tuning.runner import MODEL_FILE, Entry
from nc_onnx.tuning.speed import Timing

FORMAT_VERSION = 2
STATE_FILE = "tuning.json"
_OPTIONAL = ("origins", "safer", "figures", "timing")
_ROLE = "tuning state"


def _plain(item: Any) -> dict[str, Any]:
    """Without the keys that the format may leave out."""
    fields = dataclasses.asdict(item).items()
    return {key: value for key, value in fields if value or key not in _OPTIONAL}


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It has no named figures, and no timings.

    Its closeness came from the pooled SQNR, and so did its rankings' harm. Such scores cannot
    stand beside the judge's, so those trials run again.
    """
    outdated: dict[str, Any] = {"trials": {}, "rankings": {}}
    is_outdated = state["made_for"]["metric"] == "closeness"
    return {**state, "baseline_figures": {}, **(outdated if is_outdated else {})}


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
    """Without a folder of the user's, nothing is written but the best model, under `scratch`."""

    def __init__(self, folder: Path | None, scratch: Path, identity: dict[str, str]) -> None:
        self._is_kept = folder is not None
        self._folder = folder or scratch
        self._identity = identity
        self.baseline: float | None = None
        self.baseline_figures: Figures = {}
        #: By the JSON form of the config that was asked for.
        self.entries: dict[str, Entry] = {}
        self.rankings: dict[str, list[LayerSensitivity]] = {}
        self._statistics: dict[str, Statistics] = {}
        current_guard().will_write(_ROLE, self._folder / STATE_FILE)
        if (self._folder / STATE_FILE).exists():
            self._load(self._folder / STATE_FILE)

    def _load(self, path: Path) -> None:
        text = read_text(path, _ROLE)
        try:
            state = upgraded(json.loads(text), "a tuning state", DataError, [_from_version_1])
            other = [k for k, v in self._identity.items() if state["made_for"][k] != v]
            self.baseline = float(state["baseline"])
            self.baseline_figures = dict(state["baseline_figures"])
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
            raise ConfigError(
                f"The work folder {path.parent} belongs to a run with different "
                f"{' and '.join(other)}. Choose another folder, or empty this one."
            )

    def save(self) -> None:
        if self._is_kept:
            state = {
                "version": FORMAT_VERSION,
                "made_for": self._identity,
                "baseline": self.baseline,
                "baseline_figures": self.baseline_figures,
                "trials": self.entries,
                "rankings": self.rankings,
            }
            text = json.dumps(state, default=_plain, allow_nan=False)
            atomic_write(self._folder / STATE_FILE, text + "\n")

    def statistics(self, scope: str) -> Statistics | None:
        path = self._folder / f"statistics-{scope}.json"
        # Statistics without a finished trial may be left over from another run.
        if scope not in self._statistics and self.entries and path.exists():
            self._statistics[scope] = Statistics.load(path)
        return self._statistics.get(scope)

    def keep_statistics(self, scope: str, statistics: Statistics | None) -> None:
        if statistics and len(statistics) > len(self._statistics.get(scope, ())):
            self._statistics[scope] = statistics
            if self._is_kept:
                statistics.save(self._folder / f"statistics-{scope}.json")

    def start(self, baseline: float, figures: Figures) -> None:
        """Begin a new run in this folder."""
        with output_errors(self._folder):
            for stale in self._folder.glob(f"statistics-{'[0-9a-f]' * 16}.json"):
                stale.unlink()
        self.baseline = baseline
        self.baseline_figures = figures
        self.save()

    def model_path(self, digest: str) -> Path:
        return self._folder / f"model-{digest[:16]}" / MODEL_FILE

    def keep_model(self, digest: str, built: Path) -> None:
        """Move a model's files in. The model goes last, so that it is never there without data."""
        target = self.model_path(digest)
        with output_errors(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            for file in sorted(built.iterdir(), key=lambda file: file.name == MODEL_FILE):
                draft = target.with_name("draft")
                shutil.move(file, draft)
                draft.replace(target.with_name(file.name))

    def drop_models(self, digests: Iterable[str]) -> None:
        for digest in filter(None, digests):
            shutil.rmtree(self.model_path(digest).parent, ignore_errors=True)
