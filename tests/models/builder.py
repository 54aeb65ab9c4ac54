"""Build small ONNX models, run them and compare their outputs."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

Sample = dict[str, np.ndarray]
Case = tuple[onnx.ModelProto, list[Sample]]
Shape = Sequence[int | str | None]

SAMPLE_COUNT = 8


def value(name: str, shape: Shape | None, dtype: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return make_tensor_value_info(name, dtype, shape)


class GraphBuilder:
    """A graph under construction, with its own random stream."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    value = staticmethod(value)

    def normal(self, *shape: int, std: float = 1.0) -> np.ndarray:
        return self.rng.normal(0.0, std, shape).astype(np.float32)

    def matrix(self, rows: int, columns: int) -> np.ndarray:
        return self.normal(rows, columns, std=rows**-0.5)

    def kernel(self, out_channels: int, in_channels: int, size: int = 3) -> np.ndarray:
        return self.normal(out_channels, in_channels, size, size, std=in_channels**-0.5 / size)

    def const(self, name: str, data: Any, dtype: type = np.float32) -> str:
        self.initializers.append(from_array(np.asarray(data, dtype=dtype), name))
        return name

    def op(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        attributes.setdefault("name", f"{op_type}_{output}")
        self.nodes.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def linear(self, source: str, output: str, rows: int = 16, columns: int = 16) -> str:
        weight = self.const(f"{output}_w", self.matrix(rows, columns))
        return self.op("MatMul", [source, weight], output)

    def conv(self, source: str, output: str, in_channels: int = 4, out_channels: int = 4) -> str:
        weight = self.const(f"{output}_w", self.kernel(out_channels, in_channels))
        bias = self.const(f"{output}_b", self.normal(out_channels, std=0.1))
        return self.op("Conv", [source, weight, bias], output, pads=[1, 1, 1, 1])

    def graph(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        name = f"makes_{outputs[-1].name}"
        return make_graph(self.nodes, name, inputs, outputs, self.initializers)

    def model(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        opset: int = 17,
        ir_version: int = 8,
    ) -> onnx.ModelProto:
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [make_opsetid("", opset), *(make_opsetid(domain, 1) for domain in domains)]
        return make_model(self.graph(inputs, outputs), opset_imports=opsets, ir_version=ir_version)

    def samples(self, shape: Sequence[int]) -> list[Sample]:
        return [{"x": self.normal(*shape)} for _ in range(SAMPLE_COUNT)]

    def case(
        self, shape: Sequence[int], outputs: dict[str, Shape], opset: int = 17, ir_version: int = 8
    ) -> Case:
        """Finish a model whose only input is a standard normal ``x``."""
        values = [value(name, dims) for name, dims in outputs.items()]
        return self.model([value("x", shape)], values, opset, ir_version), self.samples(shape)


def _session(model: onnx.ModelProto, fused: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def run(model: onnx.ModelProto, feed: Sample, fused: bool = True) -> list[np.ndarray]:
    """The outputs of one run, with onnxruntime's default graph optimisations.

    Run a model for an accelerator with `fused=False`: without VNNI, the CPU's integer kernels
    saturate on its full-range weights.
    """
    return _session(model, fused).run(None, feed)


def run_all(
    model: onnx.ModelProto, samples: Sequence[Sample], fused: bool = True
) -> list[list[np.ndarray]]:
    """The outputs for each sample, from one session."""
    session = _session(model, fused)
    return [session.run(None, sample) for sample in samples]


def sqnr(
    float_model: onnx.ModelProto,
    quantized_model: onnx.ModelProto,
    samples: Sequence[Sample],
    fused: bool = True,
) -> list[float]:
    """Signal-to-noise ratio in dB of each output, pooled over the samples."""
    signal = np.zeros(len(float_model.graph.output))
    noise = np.zeros_like(signal)
    runs = zip(run_all(float_model, samples), run_all(quantized_model, samples, fused), strict=True)
    for expected_outputs, actual_outputs in runs:
        pairs = zip(expected_outputs, actual_outputs, strict=True)
        for index, (expected, actual) in enumerate(pairs):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            reference = expected.astype(np.float64)
            signal[index] += np.sum(reference**2)
            noise[index] += np.sum((reference - actual) ** 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(noise == 0, np.inf, 10 * np.log10(signal / noise)).tolist()


def worst_sqnr_db(report) -> float | None:
    """A report's lowest SQNR, caches aside. Outputs of variable length count only if all are."""
    judged = (output for output in report.outputs if not output.is_cache)
    measured = [(o.variable_length, o.sqnr_db) for o in judged if o.sqnr_db is not None]
    return min(measured)[1] if measured else None


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and every graph nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def op_types(model: onnx.ModelProto) -> Counter[str]:
    """How often each operator occurs, subgraphs included."""
    return Counter(node.op_type for graph in all_graphs(model.graph) for node in graph.node)


@functools.cache
def newest_opset() -> int:
    """The newest default-domain opset that the installed onnxruntime runs."""
    g = GraphBuilder()
    g.op("Relu", ["x"], "y")
    # onnx 1.22 defines an opset for which its helpers know no IR version.
    known = max(opset for domain, opset in onnx.helper.OP_SET_ID_VERSION_MAP if domain == "ai.onnx")
    for opset in range(known, 17, -1):
        with contextlib.suppress(runtime_state.Fail, runtime_state.NotImplemented):
            _session(g.case([1], {"y": [1]}, opset)[0])
            return opset
    return 17
