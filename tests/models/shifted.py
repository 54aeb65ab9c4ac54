"""A product whose input has a mean."""

import numpy as np

from tests.models.builder import GraphBuilder, value

WIDTH = 256


def normed(shift, *, bias=True, also_output=False, alpha=None):
    """A norm with this shift, and a product that reads it through a Reshape."""
    g = GraphBuilder()
    operands = ["x", g.const("gain", np.ones(WIDTH)), g.const("shift", shift)]
    g.op("LayerNormalization", operands, "normed")
    g.op("Reshape", ["normed", g.const("flat", [-1, WIDTH], np.int64)], "rows")
    operands = ["rows", g.const("w", g.matrix(WIDTH, 1024)), *[g.const("b", g.normal(1024))] * bias]
    g.op("Gemm", operands, "y", alpha=alpha)
    outputs = [value("y", ["rows", 1024]), *[value("normed", [1, "n", WIDTH])] * also_output]
    samples = [{"x": g.normal(1, 24, WIDTH)} for _ in range(8)]
    return g.model([value("x", [1, "n", WIDTH])], outputs, opset=17), samples
