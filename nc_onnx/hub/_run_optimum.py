"""The program that exports a downloaded checkpoint. The package runs it, and never imports it.

Its arguments are the checkpoint's folder, ORG/NAME@COMMIT, the task on the model's card or "", and
the folder to write. After a failure, the last line on stderr says why.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any


def choose_task(folder: Path, config: dict[str, Any], stated: str) -> str:
    """Return optimum's name for what a model of transformers does, with a cache if it has one.

    optimum infers none for a local folder, and does not know every task that a card may state.
    """
    from optimum.exporters.tasks import TasksManager

    model_type = config.get("model_type", "")
    try:
        supported = TasksManager.get_supported_tasks_for_model_type(
            model_type, "onnx", library_name="transformers"
        )
    except KeyError:
        if "auto_map" in config:
            raise ValueError("it needs the repository's own code, which is never run") from None
        raise ValueError(f"it does not know the model type {model_type!r}") from None
    tasks = [TasksManager.map_from_synonym(stated)]
    if any(folder.glob("*_Pooling")):  # An encoder of sentences ignores the checkpoint's head.
        tasks.append("feature-extraction")
    for architecture in config.get("architectures") or ():
        classes = TasksManager._TRANSFORMERS_TASKS_TO_MODEL_MAPPINGS.items()
        tasks += [task for task, by_type in classes if architecture in by_type.values()]
    task = next((task for task in tasks if task in supported), None)
    if task is None:
        raise ValueError(f"its task is none of {', '.join(supported)}")
    has_cache = task != "feature-extraction" and f"{task}-with-past" in supported
    return f"{task}-with-past" if has_cache else task


def export(folder: str, pinned: str, stated_task: str, output: str) -> None:
    from optimum.exporters.onnx import main_export

    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    if "architecture" in config:  # timm reads the cache only by a repository's name.
        model, library, task = pinned, "timm", "image-classification"
    else:
        # As sentence-transformers' own library, it would get outputs that its loader cannot read.
        model, library, task = (
            folder,
            "transformers",
            choose_task(Path(folder), config, stated_task),
        )
    main_export(model, output, task=task, library_name=library, trust_remote_code=False)


if __name__ == "__main__":
    try:
        export(*sys.argv[1:])
    except Exception as error:
        sys.exit("\n" + (" ".join(str(error).split()) or type(error).__name__))
