"""Tiny applications: an encoder with its decoder, as optimum exports them, and a stream."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser

WIDTH, VOCABULARY = 64, 48
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"


def build(text, **weights):
    model = parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    graphs = [model.graph]
    for graph in graphs:
        for node in graph.node:
            node.name = node.output[0] + "_node"
            graphs.extend(attribute.g for attribute in node.attribute if attribute.g.node)
    return model


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def weight(seed, rows=WIDTH, columns=WIDTH):
    return normal(seed, rows, columns) / np.float32(rows**0.5)


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    is_proto = isinstance(model, onnx.ModelProto)
    return ort.InferenceSession(model.SerializeToString() if is_proto else str(model), options)


def linear(seed=0, source="x", result="y"):
    text = (
        f"g (float[b, 64] {source}) => (float[b, 64] {result}) {{{result} = MatMul({source}, W)}}"
    )
    return build(text, W=weight(seed))


def stream_model(decay=0.999):
    text = """g (float[b, 64] x, float[b, 64] memory) => (float[b, 64] y, float[b, 64] carried) {
        a = MatMul(x, A) c = MatMul(memory, Q) carried = Add(a, c) y = MatMul(carried, B) }"""
    turn = np.linalg.qr(normal(2, 64, 64))[0] * np.float32(decay)
    return build(text, A=weight(0), B=weight(1), Q=turn)


def run_stream(model, steps=200, seed=3):
    runner, state, feeds, outputs = session(model), np.zeros((1, 64), np.float32), [], []
    for x in normal(seed, steps, 1, 64):
        feeds.append({"x": x, "memory": state})
        y, state = runner.run(None, feeds[-1])
        outputs.append(y)
    return feeds, np.array(outputs)


def encoder(seed=0):
    text = """g (float[batch, source, 64] input_features)
        => (float[batch, source, 64] last_hidden_state) {
        h = MatMul(input_features, A) r = Tanh(h) last_hidden_state = MatMul(r, B) }"""
    return build(text, A=weight(seed), B=weight(seed + 1))


def decoder():
    """The cross cache is computed by the first step, and later steps give a dummy in its place."""
    text = """g (int64[batch, target] input_ids, float[batch, source, 64] encoder_hidden_states,
        float[batch, 1, past, 64] own, float[batch, 1, source2, 64] cross, bool[1] use_cache_branch)
        => (float[batch, target, 48] logits, float[batch, 1, total, 64] grown,
            float[batch, 1, source3, 64] given) {
        keys, given = If(use_cache_branch) <
            then_branch = cached () => (float[?, ?, ?, ?] k1, float[?, ?, ?, ?] g1) {
                k1 = Identity(cross) g1 = Identity(DUMMY) },
            else_branch = first () => (float[?, ?, ?, ?] k2, float[?, ?, ?, ?] g2) {
                p = MatMul(encoder_hidden_states, K) k2 = Unsqueeze(p, ONE) g2 = Identity(k2) }>
        e = Gather(E, input_ids) v = MatMul(e, V) u = Unsqueeze(v, ONE)
        grown = Concat<axis = 2>(own, u)
        a = ReduceMean<keepdims = 0>(grown, TWO) c = ReduceMean<keepdims = 0>(keys, TWO)
        s = Add(a, c) t = Add(s, s) h = Add(t, v) logits = MatMul(h, H) }"""
    axes = {"ONE": np.int64([1]), "TWO": np.int64([2])}
    tables = {"E": normal(12, VOCABULARY, WIDTH), "H": 3 * weight(13, WIDTH, VOCABULARY)}
    dummy = np.zeros((0, 1, 1, 64), np.float32)
    model = build(text, K=weight(10), V=weight(11), DUMMY=dummy, **axes, **tables)
    names = {"own": "past_key_values.0.decoder.key", "cross": "past_key_values.0.encoder.key"}
    names |= {"grown": "present.0.decoder.key", "given": "present.0.encoder.key"}
    bodies = [a.g for node in model.graph.node for a in node.attribute if a.g.node]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for node in (node for graph in (model.graph, *bodies) for node in graph.node):
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
    return model


def export(folder):
    folder.mkdir(parents=True)
    onnx.save(encoder(), folder / ENCODER)
    onnx.save(decoder(), folder / DECODER)
    settings = {"decoder_start_token_id": 0, "eos_token_id": VOCABULARY, "max_length": 7}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text("{}")
    return folder


def clips(count=12):
    return normal(20, count, 1, 5, WIDTH)


def transcribe(folder, inputs, forced=None, steps=6):
    """Returns each clip's tokens and logits, and every feed of the decoder."""
    first, second = session(folder / ENCODER), session(folder / DECODER)
    tokens, logits, feeds = [], [], []
    for number, clip in enumerate(inputs):
        own = cross = np.zeros((1, 1, 0, WIDTH), np.float32)
        hidden, token = first.run(None, {"input_features": clip})[0], 0
        tokens.append([])
        for step in range(steps):
            feed = {"input_ids": np.int64([[token]]), "encoder_hidden_states": hidden}
            feed |= {"past_key_values.0.decoder.key": own, "past_key_values.0.encoder.key": cross}
            feeds.append({**feed, "use_cache_branch": np.array([step > 0])})
            scores, own, given = second.run(None, feeds[-1])
            cross = cross if step else given
            token = forced[number][step] if forced else int(scores.argmax())
            tokens[-1].append(token)
            logits.append(scores)
    return tokens, np.array(logits), feeds
