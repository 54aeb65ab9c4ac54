"""onnxruntime sessions that read a model's weights where they already lie."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
import onnxruntime as ort

from nc_onnx.errors import ConfigError, ModelError, suggest
from nc_onnx.files import cleaning_up, existing, reason, temporary_errors
from nc_onnx.graph.saving import EXTERNAL_DATA_BYTES, write_tensors
from nc_onnx.graph.skeleton import (
    Skeleton,
    is_external,
    make_skeleton,
    point_at,
    tensor_bytes,
)
from nc_onnx.graph.spill import stash
from nc_onnx.runtime.providers import Provider as Provider
from nc_onnx.runtime.providers import attach, provider_name, require_provider
from nc_onnx.runtime.unsharing import with_unshared_weights
from nc_onnx.runtime.windowed_cache import let_caches_grow

Optimization = Literal["none", "basic", "extended", "all"]

_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_FATAL_ONLY = 4
# onnxruntime takes tensors from memory only for the main graph. Those of subgraphs go into the
# proto up to this size, and through a temporary file beyond it.
NESTED_INLINE_BYTES = 2**26
# What onnxruntime says when it cannot save an optimised model.
_WRITE_FAILURES = ("Failed to write", "Failed to flush", "Protobuf serialization failed")
# Before release 1.24, onnxruntime takes no tensors from memory.
_READS_FROM_MEMORY = hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory")
_REMEDIES = {
    "not a registered function/op": (
        "If the operator is a custom one, pass its library in custom_op_libraries."
    ),
    "Could not find an implementation": (
        "The execution provider has no kernel for this operator, opset and type, as happens on "
        "the CPU with a graph that was optimised for a GPU. Name a provider that has one in "
        "providers (--provider), or a library in custom_op_libraries. To quantize without "
        "running the model, give no data and set verify=False (--no-verify)."
    ),
    "IR version": "Upgrade onnxruntime, or export the model with an older IR version.",
    "under development": "Upgrade onnxruntime, or export the model with an older opset.",
}


@dataclasses.dataclass(frozen=True)
class RuntimeOptions:
    """How onnxruntime runs a model.

    Attributes:
        providers: Execution providers in order of preference: names or (name, options) pairs.
        custom_op_libraries: Paths of shared libraries that hold custom operators.
        threads: Threads for each operator; 0 lets onnxruntime choose.
        in_memory: Write no model bytes to disk, and silence onnxruntime's process-wide log.
        exact_products: Do not let uint8 x int8 products saturate, as they do on x86 without VNNI.
    """

    providers: Sequence[Provider] = dataclasses.field(default=("CPUExecutionProvider",), hash=False)
    custom_op_libraries: Sequence[str | os.PathLike[str]] = ()
    threads: int = 0
    in_memory: bool = False
    exact_products: bool = False

    def __post_init__(self) -> None:
        providers = tuple(map(_checked_provider, _as_tuple(self.providers, "providers")))
        if not providers:
            raise ConfigError("providers is empty. Name one, such as 'CPUExecutionProvider'.")
        libraries = _as_tuple(self.custom_op_libraries, "custom_op_libraries")
        for library in libraries:
            if not isinstance(library, str | os.PathLike):
                raise ConfigError(f"custom_op_libraries holds paths, not {library!r}.")
        libraries = tuple(existing(path, "custom operator library") for path in libraries)
        if isinstance(self.threads, bool) or not isinstance(self.threads, int) or self.threads < 0:
            raise ConfigError(f"threads must be a whole number from 0, not {self.threads!r}.")
        if not isinstance(self.in_memory, bool):
            raise ConfigError(f"in_memory must be True or False, not {self.in_memory!r}.")
        object.__setattr__(self, "providers", providers)
        object.__setattr__(self, "custom_op_libraries", tuple(map(os.path.abspath, libraries)))


class Session:
    """An onnxruntime session of a model in memory, with the results that its saved file gives.

    A subclass for another runtime sets `output_names`, and overrides `__init__` and `run`.

    Args:
        model: The model to run. It is not changed, and its weights are read where they lie.
        options: Providers, threads and so on. The default is the CPU with all its threads.
        optimization: onnxruntime's level of graph optimisation: "none", "basic", "extended" or
            "all". From "extended" on, Q/DQ pairs are fused into integer kernels.
        spin: Let idle threads spin, as they do in a default session. Otherwise they sleep, so
            that they do not starve numpy between runs.
        profile_prefix: Time every node until `end_profiling`, for a file whose path starts so.
        shapes_first: Run each Shape node as soon as it can. One that waits keeps its input alive.

    Raises:
        ModelError: onnxruntime cannot load the model.
        ConfigError: A provider does not start.
    """

    def __init__(
        self,
        model: ir.Model,
        options: RuntimeOptions | None = None,
        *,
        optimization: Optimization = "all",
        spin: bool = False,
        profile_prefix: Path | None = None,
        shapes_first: bool = False,
    ) -> None:
        options = options or RuntimeOptions()
        settings = session_settings(options, optimization, spin=spin)
        if shapes_first:
            settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        if profile_prefix is not None:
            settings.enable_profiling = True
            settings.profile_file_prefix = os.fspath(profile_prefix)
        self._session, self._buffers = open_session(model, options, settings)
        self._input_names = {value.name for value in model.graph.inputs}
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        """Run the model once, and return its outputs in the order that was asked for.

        Args:
            feed: A value for each input, by name. Keys that are not inputs are ignored.
            outputs: The names of the outputs to compute. The default is all `output_names`.
        """
        names = self.output_names if outputs is None else list(outputs)
        if not names:
            return []
        inputs = {
            name: np.asarray(value) if isinstance(value, np.generic) else value
            for name, value in feed.items()
            if name in self._input_names
        }
        with _runtime_errors("run the model", "Check the inputs' names, shapes, types and values."):
            return list(self._session.run(names, inputs))

    def end_profiling(self) -> Path:
        """Stop timing the nodes, and return the JSON file of the profiler's events."""
        return Path(self._session.end_profiling())

    def run_in_place(self, feed: Mapping[str, Any], shared: Mapping[str, str]) -> None:
        """Run the model once, with some outputs written over inputs. The others are dropped.

        Args:
            feed: An array for each input, by name.
            shared: For each such output, the name of the input whose array receives it.
        """
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
        binding = self._session.io_binding()
        with _runtime_errors("run the model", "Check the inputs' names, shapes, types and values."):
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
            for name in self.output_names:
                if name in shared:
                    binding.bind_ortvalue_output(name, values[shared[name]])
                else:
                    binding.bind_output(name)
            self._session.run_with_iobinding(binding)

    def nodes_left_by(self, plugin: str) -> dict[str, str]:
        """Return the type of each node, by name, that the provider `plugin` did not take."""
        parts = self._session.get_provider_graph_assignment_info()
        left = [part for part in parts if part.ep_name != plugin]
        return {node.name: node.op_type for part in left for node in part.get_nodes()}


def session_settings(
    options: RuntimeOptions, optimization: Optimization, *, spin: bool = False
) -> ort.SessionOptions:
    """Translate our options into onnxruntime's. The arguments are those of `Session`."""
    if optimization not in _LEVELS:
        raise ConfigError(
            f"Unknown optimization {optimization!r}. {suggest(optimization, _LEVELS)}"
        )
    if options.in_memory:
        ort.set_default_logger_severity(_FATAL_ONLY)
    settings = ort.SessionOptions()
    settings.graph_optimization_level = _LEVELS[optimization]
    settings.log_severity_level = _FATAL_ONLY
    settings.intra_op_num_threads = options.threads
    if not spin:
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if options.exact_products:
        settings.add_session_config_entry("session.x64quantprecision", "1")
    for library in options.custom_op_libraries:
        with _runtime_errors(f"load {library}", "Build the library for this onnxruntime."):
            settings.register_custom_ops_library(os.fspath(library))
    return settings


def open_session(
    model: ir.Model, options: RuntimeOptions, settings: ort.SessionOptions
) -> tuple[ort.InferenceSession, list[npt.NDArray[np.uint8]]]:
    """Return an onnxruntime session, and the buffers that must live as long as it does."""
    if options.exact_products:
        model = with_unshared_weights(model)
    skeleton = make_skeleton(model)
    let_caches_grow(skeleton.proto)
    main, nested = _split_holes(skeleton)
    buffers = [_buffer(skeleton.weight(hole), model, options) for hole in main]
    if buffers:
        settings.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        settings.add_external_initializers_from_files_in_memory(
            [hole.external_data[0].value for hole in main], buffers, [b.size for b in buffers]
        )
    providers = attach(options.providers, settings)
    with (
        _loadable(skeleton, nested, options.in_memory) as content,
        _runtime_errors("load the model", "Check the model with onnx.checker."),
    ):
        session = ort.InferenceSession(content, settings, providers, enable_fallback=0)
    for name in map(provider_name, options.providers):
        if name not in session.get_providers():
            raise ConfigError(
                f"The execution provider {name!r} failed to start. "
                "Install its driver and libraries, or choose another."
            )
    return session, buffers


def _split_holes(skeleton: Skeleton) -> tuple[list[onnx.TensorProto], list[onnx.TensorProto]]:
    """Split the skeleton's missing tensors into those passed from memory, and the rest."""
    if not _READS_FROM_MEMORY:
        return [], list(skeleton.holes())
    graph = skeleton.proto.graph
    constants = [a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute]
    main = [tensor for tensor in (*graph.initializer, *constants) if is_external(tensor)]
    if len(main) == len(skeleton.weights):
        return main, []
    taken = {hole.external_data[0].value for hole in main}
    return main, [hole for hole in skeleton.holes() if hole.external_data[0].value not in taken]


def _buffer(
    tensor: ir.TensorProtocol, model: ir.Model, options: RuntimeOptions
) -> npt.NDArray[np.uint8]:
    data = tensor_bytes(tensor)
    is_view = isinstance(tensor, ir.Tensor | ir.PackedTensor) and np.may_share_memory(
        data, tensor.raw
    )
    return data if is_view or options.in_memory else stash(model, data)


@contextlib.contextmanager
def _loadable(
    skeleton: Skeleton, nested: list[onnx.TensorProto], in_memory: bool
) -> Iterator[bytes | str]:
    """Yield the bytes or the path of a model that includes the `nested` tensors."""
    size = sum(skeleton.weight(hole).nbytes for hole in nested)
    if in_memory and size > EXTERNAL_DATA_BYTES:
        raise ModelError(
            "onnxruntime reads over 2 GB of weights only from a file, if they are in subgraphs or "
            "it is older than 1.24. Move them to the main graph, or turn in_memory off."
        )
    if in_memory or size <= NESTED_INLINE_BYTES:
        for hole in nested:
            skeleton.fill(hole)
        yield skeleton.proto.SerializeToString()
        return
    with private_folder() as folder:
        with open(folder / "nested.data", "wb") as file:
            extents, _ = write_tensors(map(skeleton.weight, nested), file)
        for hole, (offset, length) in zip(nested, extents, strict=True):
            point_at(hole, "nested.data", offset, length)
        (folder / "model.onnx").write_bytes(skeleton.proto.SerializeToString())
        yield str(folder / "model.onnx")


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder that only this user can read."""
    with (
        cleaning_up(),
        temporary_errors(),
        tempfile.TemporaryDirectory(prefix="nc-onnx-", ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


@contextlib.contextmanager
def _runtime_errors(action: str, usual_remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base
        cause = reason(error)
        if any(sign in cause for sign in _WRITE_FAILURES):
            with temporary_errors():
                raise OSError("the disk is full, or limits the size of files") from error
        remedy = next((text for sign, text in _REMEDIES.items() if sign in cause), usual_remedy)
        raise ModelError(f"onnxruntime cannot {action}: {cause}. {remedy}") from error


def _as_tuple(value: Any, field: str) -> tuple[Any, ...]:
    if isinstance(value, str | os.PathLike) or _is_provider_pair(value):
        return (value,)
    if not isinstance(value, Sequence):
        raise ConfigError(f"{field} must be a list, not {value!r}.")
    return tuple(value)


def _is_provider_pair(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) == 2
        and isinstance(value[0], str)
        and isinstance(value[1], Mapping)
    )


def _checked_provider(provider: Any) -> Provider:
    if _is_provider_pair(provider):
        _checked_provider(provider[0])
        return provider[0], dict(provider[1])
    if not isinstance(provider, str):
        raise ConfigError(f"A provider is a name or a (name, options) pair, not {provider!r}.")
    require_provider(provider)
    return provider
