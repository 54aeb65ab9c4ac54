"""Models with every kind of output, and ways to damage them by a known amount."""

import numpy as np
import onnx

import nc_onnx
from tests.models.written import written

#: x [N, 64] to l [N, width]
MLP = "a = MatMul(x, w1)  b = Relu(a)  l = MatMul(b, w2) "
#: x [1, 3, 16, 16] to f [1, 16, 8, 8]
TRUNK = "a = Conv <pads=[1,1,1,1], strides=[2,2]> (x, w1)  f = Relu(a) "


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def batches(count, *shape, seed=1):
    return [{"x": x} for x in normal(count, *shape, seed=seed)]


def mlp(outputs, tail, width=10, gain=1, **constants):
    weights = {"w1": (64, 64), "w2": normal(64, width, seed=2) * np.float32(gain / 6)}
    text = f"(float[N,64] x) => ({outputs}) {{ {MLP} {tail} }}"
    return written(text, **weights, **constants)[0]


def convnet(outputs, tail, **constants):
    text = f"(float[1,3,16,16] x) => ({outputs}) {{ {TRUNK} {tail} }}"
    return written(text, w1=(16, 3, 3, 3), **constants)[0]


def changed(model, **changes):
    """A copy whose named constants went through a function each."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.name in changes:
            array = onnx.numpy_helper.to_array(tensor)
            new = np.asarray(changes[tensor.name](array), array.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
    return copy


def noisy(model, size, name="w1", seed=3):
    """A copy with noise in one weight, of `size` times its deviation."""
    return changed(model, **{name: lambda w: w + size * w.std() * normal(*w.shape, seed=seed)})


def finding(model, other, data, **arguments):
    """The finding that decides the verdict."""
    return nc_onnx.compare(model, other, data=data, **arguments).checks[0].findings[0]


def classifier(classes):
    """A model that tells clusters apart, as a trained one does, and samples from them."""
    centres = np.linalg.qr(normal(64, 64, seed=5))[0][:classes]
    # Most of what varies in the inputs has no bearing on the class.
    noise = normal(128, 64) @ (6 * np.eye(64, dtype=np.float32) - 5 * centres.T @ centres)
    rows = 4 * centres[np.arange(128) % classes] + noise
    text = "(float[N,64] x) => (float[N,C] y) { a = MatMul(x, w1)  y = MatMul(a, w2) }"
    head = 2 * (centres - centres.mean(0)).T
    turn = np.linalg.qr(normal(64, 64, seed=6))[0]
    model = written(text, w1=turn, w2=turn.T @ head)[0]
    return model, [{"x": x} for x in rows.reshape(8, 16, 64)]


def detector(tail="y = Identity(both)", outputs="float[1,12,64] y"):
    """A box in pixels and 8 rare scores for each of 64 anchors."""
    centres = np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64) * 40 + 20
    return convnet(
        outputs,
        f"""g = Conv(f, wb)  h = Reshape(g, four)  boxes = Add(h, priors)
        k = Conv(f, wc, shy)  m = Reshape(k, eight)  scores = Sigmoid(m)
        both = Concat <axis=1> (boxes, scores)  {tail}""",
        wb=(4, 16, 1, 1),
        wc=normal(8, 16, 1, 1),
        shy=[-8.0] * 8,
        four=[1, 4, 64],
        eight=[1, 8, 64],
        priors=np.concatenate([centres, np.full((2, 64), 30)]).astype(np.float32),
    )


def recogniser():
    """24 frames of 12 classes, more than half of them the blank."""
    text = f"(float[N,24,64] x) => (float[N,24,12] y) {{ {MLP} s = Add(l, blank)  y = Softmax(s) }}"
    return written(text, w1=(64, 64), w2=normal(64, 12) / 2, blank=[7.0] + [0.0] * 11)[0]


def language_model(offset=0.0):
    """A model that knows which token tends to follow which, and text that it could have written."""
    table, head = normal(200, 32), normal(32, 200, seed=2) / 2
    text = """(int64[N,T] input_ids) => (float[N,T,200] y) {
        e = Gather(table, input_ids)  l = MatMul(e, w1)  y = Add(l, offset) }"""
    rng, ids = np.random.default_rng(0), np.zeros((16, 48), np.int64)
    for step in range(1, ids.shape[1]):
        ids[:, step] = (table[ids[:, step - 1]] @ head + rng.gumbel(size=(16, 200))).argmax(1)
    model = written(text, table=table, w1=head, offset=offset)[0]
    return model, [{"input_ids": row[None]} for row in ids]
