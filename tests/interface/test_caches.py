"""One rule finds the caches among inputs and outputs, and pairs them."""

import onnx_ir as ir
import pytest

from nc_onnx.interface.caches import cache_sources, is_cache
from nc_onnx.interface.wiring import find_wiring
from tests.models import applications


def passing_on(inputs, outputs):
    """A model with these caches, whose graph says nothing about which belongs to which."""
    declared = [", ".join(f"float[b, 2, n, 4] {c}{i}" for i in range(len(names)))
                for c, names in (("i", inputs), ("o", outputs))]  # fmt: skip
    body = " ".join(f"o{index} = Relu(i0)" for index in range(len(outputs)))
    text = f"g ({declared[0]}) => (float[b, t, 9] y, {declared[1]}) {{ y = Relu(i0) {body} }}"
    model = ir.from_proto(applications.build(text))
    values = [*model.graph.inputs, *model.graph.outputs[1:]]
    for value, name in zip(values, [*inputs, *outputs], strict=True):
        value.name = name
    return model


@pytest.mark.parametrize(
    "pairs",
    [
        {"past_key_values.1.key": "present.1.key", "past_key_values.10.key": "present.10.key"},
        {"past_0": "present_0", "past_1": "present_1"},
        {"past_key_0": "present_key_0", "past_value_0": "present_value_0"},
    ],
)
def test_named_caches_are_paired_in_any_order(pairs):
    model = passing_on(list(pairs), list(pairs.values())[::-1])
    assert cache_sources(model, model) == pairs


def test_outputs_without_a_telling_name_are_paired_in_order():
    model = passing_on(["past_0", "past_1"], ["first", "second"])
    assert cache_sources(model, model) == {"past_0": "first", "past_1": "second"}


def test_a_cache_that_the_graph_grows_needs_no_name():
    text = """g (float[b, 1, 4] x, float[b, n, 4] u, float[b, n, 4] v)
        => (float[b, m, 4] y, float[b, m, 4] p, float[b, m, 4] q) {
        q = Concat<axis = 1>(u, x) p = Concat<axis = 1>(v, x) y = Add(p, q) }"""
    model = ir.from_proto(applications.build(text))
    values = [*model.graph.inputs, *model.graph.outputs]
    assert [value.name for value in values if is_cache(value)] == ["u", "v", "p", "q"]
    assert cache_sources(model, model) == {"u": "q", "v": "p"}


def test_a_denoiser_behind_a_text_encoder_is_no_decoder():
    text = """g (float[b, t, 64] sample, float timestep, float[b, t, 64] encoder_hidden_states)
        => (float[b, t, 64] y) { s = Add(sample, encoder_hidden_states) y = Mul(s, timestep) }"""
    models = {
        "encoder": ir.from_proto(applications.encoder()),
        "unet": ir.from_proto(applications.build(text)),
    }
    assert find_wiring(models) is None
    wiring = find_wiring({**models, "decoder": ir.from_proto(applications.decoder())})
    assert (wiring.encoder, wiring.decoders) == ("encoder", {"decoder"})
