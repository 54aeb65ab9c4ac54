"""Whether a model predicts tokens follows from its structure, whatever its names."""

import numpy as np
import onnx_ir as ir
import pytest

from nc_onnx.interface.vocabulary import is_language_model, vocabulary_size
from tests.models import applications, networks


def model_of(body, table_rows=1200, head_width=1200, inputs="int64[b, t] a"):
    weights = {
        "E": np.zeros((table_rows, 8), np.float32),
        "H": np.zeros((8, head_width), np.float32),
        "B": np.zeros(head_width, np.float32),
    }
    text = f"g ({inputs}) => (float[b, t, n] y) {{ {body} }}"
    return ir.from_proto(applications.build(text, **weights))


PLAIN = "e = Gather(E, a) y = MatMul(e, H)"


@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        "e = Gather(E, a) t = Transpose(E) y = MatMul(e, t)",
        "e = Gather(E, a) y = Gemm<transB = 1>(e, E)",
        "t = Transpose(H) c = Cast<to = 6>(a) e = Gather(t, c) y = MatMul(e, H)",
        "e = Gather(E, a) p = MatMul(e, H) s = Add(B, p) c = Tanh(s) y = LogSoftmax(c)",
    ],
)
def test_a_head_as_wide_as_the_token_table_scores_tokens(body):
    model = model_of(body)
    assert vocabulary_size(model.graph.outputs[0]) == 1200
    assert is_language_model(model)


def test_a_padded_head_still_scores_tokens():
    assert vocabulary_size(model_of(PLAIN, head_width=1216).graph.outputs[0]) == 1216


@pytest.mark.parametrize(
    "model",
    [
        model_of(PLAIN, head_width=5000),
        model_of(PLAIN, inputs="int64[b, t] a, int64[b, t] position_ids", table_rows=9),
        model_of(PLAIN.replace(", a)", ", position_ids)"), inputs="int64[b, t] position_ids"),
        model_of("e = Gather(E, a) p = MatMul(e, H) r = Relu(p) y = Add(p, r)"),
    ],
    ids=["many tags", "small table", "positions", "residual"],
)
def test_other_wide_outputs_score_no_tokens(model):
    assert vocabulary_size(model.graph.outputs[0]) is None
    assert not is_language_model(model)


def test_an_alphabet_is_a_vocabulary_but_makes_no_language_model():
    model = ir.from_proto(networks.decoder(cache=True)[0])
    sizes = [vocabulary_size(output) for output in model.graph.outputs]
    assert sizes == [networks.VOCABULARY, None, None, None, None]
    assert not is_language_model(model)
