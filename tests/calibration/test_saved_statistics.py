"""Saved statistics still serve, though they name other tensors or are of fewer batches."""

import json

import pytest

import nc_onnx
from nc_onnx import DataError
from tests.models import networks
from tests.models.builder import run, sqnr
from tests.models.written import written

GATED = "c = Conv(x, a) g = HardSigmoid(c) u = Mul(c, g) z = Add(u, c)"


def from_ranges(body, tensors, path):
    """Quantize from a file that has the ranges of just these tensors."""
    text = "(float[1,3,9,9] x) => ({}) {{{} y = Conv(z, b)}}"
    constants = {"p": [0, 0, 1, 1] * 2, "a": (16, 3, 3, 3), "b": (16, 16, 3, 3)}
    outputs = ", ".join(f"float[1,{name}1,{name}2,{name}3] {name}" for name in tensors)
    tapped, samples = written(text.format(outputs, body), **constants)
    values = zip(*(run(tapped, feed) for feed in samples), strict=True)
    entries = [
        {"tensor": name, "kind": "range", "axis": 0, "samples": "", "rewrites": ""}
        | {"values": {"low": min(a.min() for a in seen), "high": max(a.max() for a in seen)}}
        for name, seen in zip(tensors, values, strict=True)
    ]
    path.write_text(json.dumps({"version": 1, "model": "", "summaries": entries}, default=float))
    model, _ = written(text.format("float[1,16,h,w] y", body), **constants)
    return model, samples, nc_onnx.quantize(model, None, "static_quant", statistics=path)


@pytest.mark.parametrize(
    ("body", "tensors"),
    [
        ("q = Pad(x, p) z = Conv(q, a)", "qzy"),
        ("c = Conv(x, a) t = Tanh(c) z = Pad(t, p)", "xczy"),
        (GATED, "xczy"),
    ],
)
def test_every_layer_is_static_as_it_was(body, tensors, tmp_path):
    model, samples, result = from_ranges(body, tensors, tmp_path / "s.json")
    assert [layer.form for layer in result.report.layers] == ["static int8"] * 2
    assert sqnr(model, result.model, samples)[0] > 28


def test_a_range_that_a_layer_needs_is_still_asked_for(tmp_path):
    with pytest.raises(DataError, match="lack the range of 'z'"):
        from_ranges(GATED, "xcy", tmp_path / "s.json")


def test_statistics_of_fewer_batches_are_found_again(tmp_path):
    """Channels are balanced on some of the batches, and ranges are taken from all."""
    model, samples = networks.encoder()
    samples = samples * 4
    config = {"smooth_quant": {"alpha": "per_channel"}}
    first = nc_onnx.quantize(model, None, config, data=samples, verify=False)
    first.statistics.save(tmp_path / "s.json")
    assert "thinned" in (tmp_path / "s.json").read_text()
    second = nc_onnx.quantize(model, None, config, statistics=tmp_path / "s.json", verify=False)
    assert second.model.graph == first.model.graph
