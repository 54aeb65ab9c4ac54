"""Turn calls into lines of a recording. Nothing that goes wrong here reaches the program."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .identity import identify_source
from .seen import Content, Seen
from .store import NOTES, Store, StoredRun

# The session option that says where the external data of a model given as bytes lies.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# An array of up to this size is stored in its call's line, and not in a file of its own.
_INLINE_BYTES = 256
# A switch has few values. An input with more is a counter, or data.
_SWITCH_VALUES = 8
_BRANCHES = 32
_MOST_NOTES = 8


class _Call(NamedTuple):
    number: int
    model: str
    run: StoredRun


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    content: Content
    #: The call that gave it, and the name of that output.
    origin: tuple[_Call, str] | None


class Recorder:
    """Records the calls of one process.

    Args:
        take: The folder in which each process makes its own.
        max_calls: The most calls to keep.
        max_bytes: The most bytes to keep.
    """

    def __init__(self, take: str, max_calls: int, max_bytes: int) -> None:
        self._settings = take, max_calls, max_bytes
        self._models: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self.is_on = True
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._store = Store(*self._settings)
        self._seen = Seen()
        self._count = 0
        self._switches: dict[tuple[str, str], list[bytes]] = {}
        self._branches: dict[str, list[list[Any]]] = {}
        self._notes: set[str] = set()

    def stop(self) -> None:
        """Record no more calls, and free the copies of arrays."""
        with self._guarded():
            self.is_on = False
            self._seen = Seen()

    @contextlib.contextmanager
    def _guarded(self, consequence: str = "A call was left out") -> Iterator[None]:
        """Hold the lock, and turn any error into a note that begins with `consequence`."""
        if self._process != os.getpid():  # A fork has files, and a lock, of its own.
            self._reset()
        with self._lock:
            try:
                yield
            except Exception as error:
                note = f"{consequence} ({type(error).__name__}: {error})."
                if note not in self._notes and len(self._notes) < _MOST_NOTES:
                    self._notes.add(note)
                    with contextlib.suppress(OSError):
                        self._store.write(NOTES, f"{note}\n".encode(errors="replace"), "ab")

    def meet(self, session: Any) -> None:
        """Read a session's model now, while its file is sure to be there."""
        with self._guarded("The calls of a model that could not be read as ONNX were left out"):
            if self.is_on and not self._store.is_in_progress():
                self.stop()
            if self.is_on and session not in self._models:
                self._models[session] = {}  # If reading fails, it is not tried again.
                source = session._model_path or session._model_bytes
                self._models[session] = {
                    "model": identify_source(source, _weights_folder(session)),
                    "file": os.path.basename(session._model_path or ""),
                    "inputs": [value.name for value in session.get_inputs()],
                }

    def before(self, session: Any, feed: Callable[[], Mapping[str, Any]]) -> dict[str, Any] | None:
        """Copy a call's inputs before it runs, since it may write its outputs over them."""
        self.meet(session)
        with self._guarded():
            if self.is_on and self._models[session]:
                types = {value.name: value.type for value in session.get_inputs()}
                given = ((name, value) for name, value in feed().items() if value is not None)
                return {name: self._copy_input(value, types.get(name, "")) for name, value in given}
        return None

    def after(
        self,
        session: Any,
        inputs: dict[str, Any] | None,
        names: Sequence[str] | None,
        outputs: Callable[[], Sequence[Any]],
    ) -> None:
        """Record a call that succeeded.

        Args:
            session: The session that ran.
            inputs: What `before` returned for the call.
            names: The outputs that were asked for, or nothing if all were.
            outputs: Gives their values.
        """
        with self._guarded():
            if inputs is None or not self.is_on:
                return
            model = self._models[session]
            all_names = [v.name for v in session.get_outputs()]
            tensors = [value for value in inputs.values() if isinstance(value, _Tensor)]
            branch, is_new = self._branch(model["model"], inputs)
            call = self._place(model["model"], tensors, f"{model['model']} {branch}", is_new)
            if call.run.is_kept:
                details: dict[str, Any] = {"branch": branch}
                if names and set(names) != set(all_names):
                    details["outputs"] = list(names)
                self._write(call, model, inputs, details)
            call_bytes = sum(len(tensor.content.data) for tensor in tensors)
            for index, value in enumerate(outputs()):
                if (array := _distinctive(value)) is not None:
                    self._seen.content(array).origin = call, (names or all_names)[index]
                    call_bytes += array.nbytes
            self._seen.forget_old(call_bytes)

    def _copy_input(self, value: Any, declared: str) -> Any:
        """An input of the `declared` type as a tensor, as the entry for a text, or as a list."""
        if "seq(" in declared:
            return [self._copy_input(item, "") for item in value]
        if isinstance(value, list) and declared.startswith("tensor("):
            element = declared.removeprefix("tensor(").removesuffix(")")
            value = np.array(value, {"float": "f4", "string": "O"}.get(element, element))
        array = np.asarray(value.numpy() if hasattr(value, "is_tensor") else value)
        if array.dtype.kind in "OSU":
            if not all(isinstance(item, (str, bytes)) for item in array.flat):
                raise TypeError(f"an input of type {type(value).__name__} cannot be stored")
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
            return {"shape": array.shape, "text": texts}
        content = self._seen.content(array)
        return _Tensor(array.dtype.str, array.shape, content, content.origin)

    def _branch(self, model: str, inputs: dict[str, Any]) -> tuple[int, bool]:
        """The number of a call's branch, and whether this call is first to take it.

        A branch is one setting of what can steer an If: the scalar inputs, and which are empty.
        """
        traits: list[Any] = []
        for name, value in sorted(inputs.items()):
            if isinstance(value, _Tensor) and value.shape in ((), (1,)):
                known = self._switches.setdefault((model, name), [])
                data = value.content.data
                if data not in known and len(known) < _SWITCH_VALUES:
                    known.append(bytes(data))
                traits.append(data in known and data)
            else:
                traits.append(isinstance(value, _Tensor) and 0 in value.shape)
        branches = self._branches.setdefault(model, [])
        is_new = traits not in branches and len(branches) < _BRANCHES
        if is_new:
            branches.append(traits)
        return (branches.index(traits) if traits in branches else _BRANCHES), is_new

    def _place(self, model: str, tensors: list[_Tensor], kind: str, is_new: bool) -> _Call:
        """A call joins the run of the latest call that it reads from, or else begins one."""
        parents = (tensor.origin[0] for tensor in tensors if tensor.origin)
        parent = max(parents, key=lambda call: call.number, default=None)
        if parent and parent.run.room and (parent.run.is_kept or not is_new):
            run = parent.run
        else:
            run = self._store.begin(self._count, kind)
        run.room -= 1
        run.is_pinned |= is_new
        self._count += 1
        return _Call(self._count - 1, model, run)

    def _write(
        self, call: _Call, model: dict[str, Any], inputs: dict[str, Any], details: dict[str, Any]
    ) -> None:
        files: list[Content] = []

        def entry(value: Any, may_link: bool = False) -> Any:
            if not isinstance(value, _Tensor):
                return {"items": [*map(entry, value)]} if isinstance(value, list) else value
            found: dict[str, Any] = {"dtype": value.dtype, "shape": value.shape}
            if value.origin and may_link:
                source, output = value.origin
                found["from"] = [source.number, source.model, output]
                if (source.run, source.model) == (call.run, call.model):
                    return found  # a cache or state, which running the model gives again
            if len(value.content.data) <= _INLINE_BYTES:
                return {**found, "base64": base64.b64encode(value.content.data).decode()}
            files.append(value.content)
            return {**found, "array": value.content.name}

        entries = {name: entry(value, may_link=True) for name, value in inputs.items()}
        line = {"call": call.number, "model": call.model, **details, "inputs": entries}
        try:
            if not os.path.exists(os.path.join(self._store.folder, f"{call.model}.json")):
                self._store.write(f"{call.model}.json", json.dumps(model).encode() + b"\n")
            self._store.add(call.run, line, files)
        except OSError as error:
            self.is_on = False
            self._store.abandon()
            raise OSError(f"{error.strerror}; so were all later ones") from error


def _weights_folder(session: Any) -> str:
    try:
        return str(session.get_session_options().get_session_config_entry(_WEIGHTS_FOLDER))
    except RuntimeError:  # The option is not set.
        return ""


def _distinctive(value: Any) -> np.ndarray | None:
    """An output as an array, if no later input would equal it by chance.

    That rules out integers, such as tokens, and arrays that repeat one whole number, such as zeros.
    """
    if hasattr(value, "is_tensor"):
        is_float = value.data_type() in ("tensor(float)", "tensor(float16)", "tensor(double)")
        value = value.numpy() if is_float else None
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
        return None
    first = value.flat[0]
    is_round = not np.isfinite(first) or float(first).is_integer()
    return value if not is_round or first != value.flat[-1] or (value != first).any() else None
