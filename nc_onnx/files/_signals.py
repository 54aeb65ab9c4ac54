"""Let a process that is told to end remove its temporary files first."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """A signal that would end the process at once unwinds this block, and ends it then.

    A handler of the program's own is left alone.
    """
    owner = os.getpid()
    received = []

    def end(number: int) -> None:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def unwind(number: int, frame: object) -> None:
        if os.getpid() != owner:  # A forked worker inherits the handler, but owns no files.
            end(number)
        received.append(number)
        if len(received) == 1:  # A second signal must not cut the cleaning short.
            raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    taken = [n for n in _ENDING if is_main and signal.getsignal(n) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is unwind:
                signal.signal(number, signal.SIG_DFL)
        if received:
            end(received[0])
