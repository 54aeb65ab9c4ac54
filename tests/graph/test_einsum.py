"""An Einsum with a weight becomes a MatMul with the same results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nc_onnx.graph.loading import load_model
from nc_onnx.graph.normalize import normalize
from nc_onnx.graph.saving import to_proto
from nc_onnx.ops.layers import LayerKind, find_layers
from tests.models.builder import GraphBuilder, op_types, run, value

SIZES = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))


def lowered(equation, shape, weight_shape, *, weight_first=False, declared=True):
    g = GraphBuilder()
    operands = ["x", g.const("w", g.normal(*weight_shape))]
    g.op("Einsum", operands[::-1] if weight_first else operands, "y", equation=equation)
    proto = g.model([value("x", shape if declared else None)], [value("y", None)])
    model, feed = load_model(proto), {"x": g.normal(*shape)}
    normalize(model)
    np.testing.assert_allclose(run(to_proto(model), feed)[0], run(proto, feed)[0], atol=1e-4)
    return model


@given(st.data())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_any_contraction_with_a_weight_becomes_a_linear_layer(data):
    labels = data.draw(st.permutations("abcde"))
    first = data.draw(st.integers(0, 2))
    second = data.draw(st.integers(first + 1, 4))
    rows, summed, columns = labels[:first], labels[first:second], labels[second:]
    x, w, y = (
        "".join(data.draw(st.permutations(axes)))
        for axes in (rows + summed, summed + columns, rows + columns)
    )
    swapped = data.draw(st.booleans())
    equation = f"{w},{x}->{y}" if swapped else f"{x},{w}->{y}"
    model = lowered(equation, [SIZES[a] for a in x], [SIZES[a] for a in w], weight_first=swapped)
    assert [(x.name, x.kind) for x in find_layers(model)] == [("Einsum_y", LayerKind.LINEAR)]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("equation", ["...d,de->...e", "...d, ed -> ...e", "...d,de", "abd,de"])
def test_ellipses_and_implied_results(equation, declared):
    model = lowered(equation, (2, 3, 5), (5, 5), declared=declared)
    assert "Einsum" not in op_types(to_proto(model))


@pytest.mark.parametrize(
    ("equation", "shape", "weight"),
    [
        ("bhd,hdk->bhk", (2, 3, 4), (3, 4, 5)),
        ("ab,bc->c", (2, 3), (3, 4)),
        ("aa,ab->b", (3, 3), (3, 4)),
        ("a,b->ab", (3,), (4,)),
        ("ab,bc->ac", (2, 1), (3, 4)),
    ],
)
def test_what_is_no_single_product_stays(equation, shape, weight):
    assert "Einsum" in op_types(to_proto(lowered(equation, shape, weight)))
