"""The record of which files a model was loaded from."""

from __future__ import annotations

from dataclasses import dataclass, field

from nc_onnx.files import Guard, current_guard


@dataclass(frozen=True)
class Source:
    """The size and the files of a loaded model, including its external data."""

    size: int = 0
    files: tuple[str, ...] = ()
    #: The guard of the run that loaded the model. Results are saved through it, so that they
    #: overwrite none of the run's inputs.
    guard: Guard = field(default_factory=current_guard, compare=False, repr=False)
    #: The model file's absolute path. Its symbolic links are not resolved, because a download cache
    #: links to files with meaningless names.
    path: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        self.guard.reads(*self.files)


#: The source of a model that was built in memory.
NO_SOURCE = Source(guard=Guard())
