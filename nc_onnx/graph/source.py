"""Where a model came from."""

from __future__ import annotations

from dataclasses import dataclass, field

from nc_onnx.files import Guard, current_guard


@dataclass(frozen=True)
class Source:
    """The bytes and files that a model was loaded from, external data included."""

    size: int = 0
    files: tuple[str, ...] = ()
    #: That of the run that loaded it. Whatever is made of the model is saved through it.
    guard: Guard = field(default_factory=current_guard, compare=False, repr=False)
    #: The model file, absolute but with its links kept: a download cache links to nameless blobs.
    path: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        self.guard.reads(*self.files)


#: For a model that was built in memory.
NO_SOURCE = Source(guard=Guard())
