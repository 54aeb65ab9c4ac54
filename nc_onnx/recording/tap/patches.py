"""Patch onnxruntime's classes so that a recorder sees every call, and undo that again."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .recorder import Recorder

# By onnx.TensorProto's numbers, which a binding may give in place of a numpy type.
_TYPES = dict(enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8"), 1))
_TYPES.update({12: "u4", 13: "u8"})


class _Bound:
    """The inputs and outputs of an IOBinding, which onnxruntime has no way to list."""

    def __init__(self, binding: Any) -> None:
        # What can be known of a binding that was filled before the recording began.
        values = {n: v for n, v in getattr(binding, "_bound_inputs", {}).items() if v is not None}
        self.inputs: dict[str, Any] = {**getattr(binding, "_numpy_obj_references", {}), **values}
        self.outputs = dict.fromkeys(getattr(binding, "_bound_outputs", ()))

    def feed(self, session: Any) -> dict[str, Any]:
        """The bound inputs by name, as `run` would take them."""
        for value in session.get_inputs():
            if value.name not in self.inputs and not value.type.startswith("optional"):
                raise ValueError(f"the input {value.name!r} was bound before the recording began")
        return {n: _read(*v) if isinstance(v, tuple) else v for n, v in self.inputs.items()}


def _read(device: str, _: int, element_type: Any, shape: Any, address: int) -> np.ndarray:
    """The array that the arguments of `IOBinding.bind_input` point to."""
    if device != "cpu":
        raise ValueError(f"an input is bound by its address on {device}; bind an OrtValue")
    dtype = np.dtype(_TYPES[element_type] if isinstance(element_type, int) else element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(tuple(shape))


class SessionPatches:
    """Reports each call to a recorder, until it is removed.

    The classes are patched, and not their instances, so sessions that exist already count too.

    Args:
        sessions: The module `onnxruntime.capi.onnxruntime_inference_collection`.
        recorder: Gets each call's inputs and outputs.
    """

    def __init__(self, sessions: Any, recorder: Recorder) -> None:
        self._recorder = recorder
        self._bindings: weakref.WeakKeyDictionary[Any, _Bound] = weakref.WeakKeyDictionary()
        self._originals: list[tuple[type, str, Any]] = []
        self._patch(sessions.InferenceSession, self._open, "__init__")
        self._patch(sessions.Session, self._run, "run", "run_with_ort_values")
        self._patch(sessions.Session, self._run_async, "run_async")
        self._patch(sessions.Session, self._run_vectors, "run_with_ortvaluevector")
        self._patch(sessions.Session, self._run_bound, "run_with_iobinding")
        inputs = "bind_cpu_input", "bind_input", "bind_ortvalue_input", "clear_binding_inputs"
        self._patch(sessions.IOBinding, self._bind_input, *inputs)
        outputs = "bind_output", "bind_ortvalue_output", "clear_binding_outputs"
        self._patch(sessions.IOBinding, self._bind_output, *outputs)

    def remove(self) -> None:
        """Put the original methods back, and stop the recorder."""
        for owner, name, original in self._originals:
            setattr(owner, name, original)
        self._recorder.stop()

    def _patch(self, owner: type, handler: Callable[..., Any], *names: str) -> None:
        for name in filter(vars(owner).__contains__, names):  # older releases lack some
            self._originals.append((owner, name, vars(owner)[name]))
            setattr(owner, name, self._wrapped(vars(owner)[name], handler))

    def _wrapped(self, original: Any, handler: Callable[..., Any]) -> Any:
        """A method that gives `handler` the original one, and its arguments by position."""
        signature = inspect.signature(original)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs) if self._recorder.is_on else None
            except TypeError:  # which the original raises in its own words
                given = None
            if given is None:
                return original(*args, **kwargs)
            return handler(functools.partial(original, **given.kwargs), *given.args)

        return wrapper

    def _open(self, original: Any, session: Any, *rest: Any) -> None:
        original(session, *rest)
        self._recorder.meet(session)

    def _run(self, original: Any, session: Any, names: Any, feed: Any, *rest: Any) -> Any:
        inputs = self._recorder.before(session, lambda: feed)
        outputs = original(session, names, feed, *rest)
        self._recorder.after(session, inputs, names, lambda: outputs)
        return outputs

    def _run_async(
        self, original: Any, session: Any, names: Any, feed: Any, callback: Any, *rest: Any
    ) -> Any:
        inputs = self._recorder.before(session, lambda: feed)
        # A session that died in its own thread would wait for itself.
        alive = weakref.ref(session)

        def finish(outputs: Any, user_data: Any, error: str) -> Any:
            if not error:
                self._recorder.after(alive(), inputs, names, lambda: outputs)
            return callback(outputs, user_data, error)

        return original(session, names, feed, finish, *rest)

    def _run_vectors(
        self,
        original: Any,
        session: Any,
        options: Any,
        input_names: Any,
        values: Any,
        names: Any,
        outputs: Any,
        *rest: Any,
    ) -> Any:
        inputs = self._recorder.before(
            session, lambda: {name: values[index] for index, name in enumerate(input_names)}
        )
        result = original(session, options, input_names, values, names, outputs, *rest)
        self._recorder.after(session, inputs, names, lambda: outputs)
        return result

    def _run_bound(self, original: Any, session: Any, binding: Any, *rest: Any) -> Any:
        inputs = self._recorder.before(session, lambda: self._bound(binding).feed(session))
        result = original(session, binding, *rest)
        names = list(self._bound(binding).outputs)
        self._recorder.after(session, inputs, names, binding.get_outputs if names else list)
        return result

    def _bound(self, binding: Any) -> _Bound:
        if binding not in self._bindings:
            self._bindings[binding] = _Bound(binding)
        return self._bindings[binding]

    def _bind_input(self, original: Any, binding: Any, *given: Any) -> None:
        original(binding, *given)
        if given:
            self._bound(binding).inputs[given[0]] = given[1] if len(given) == 2 else given[1:]
        else:
            self._bound(binding).inputs.clear()

    def _bind_output(self, original: Any, binding: Any, *given: Any) -> None:
        original(binding, *given)
        if given:
            self._bound(binding).outputs[given[0]] = None
        else:
            self._bound(binding).outputs.clear()
