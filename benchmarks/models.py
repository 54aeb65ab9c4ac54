"""The benchmark's models: where each lies, what it reads, and how it is judged."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from benchmarks import inputs, tasks
from benchmarks.inputs import IMAGENET, photos, pixels
from benchmarks.programs import CachedDecoder, EncoderDecoder, Genai, Program


class Model(NamedTuple):
    #: The float model's file or folder, under ZOO.
    source: str
    read: inputs.Reader
    task: tasks.Task
    #: The recipes of other tools. The first is the rival, against which all others are timed.
    peers: tuple[str, ...]
    program: type[Program] = Program
    #: Whether it is timed on the kinds of batch of `inputs.text_batches`.
    reads_sentences: bool = False


def _wide(name: str, task: tasks.Task, peer: str, program: type[Program] = Program) -> Model:
    return Model(f"wide/{name}/model.onnx", partial(inputs.exported, name), task, (peer,), program)


def _encoder_decoder(name: str) -> Model:
    read = partial(inputs.encoder_inputs, name)
    return Model(name, read, tasks.TOKENS, ("ort-folder",), EncoderDecoder)


_CNN = ("ort-static", "nncf", "aimet", "quark")
_TRANSFORMER = ("ort-fused", "ort-dynamic", "nncf-transformer", "aimet", "quark-transformer")
_IMAGENET = pixels("pixel_values", photos, *IMAGENET)

#: The models that all tools can take.
COMMON = {
    "resnet18": Model(
        "resnet18.onnx", _IMAGENET, tasks.CLASSES, (*_CNN, "aimet-adaround", "quark-adaround")
    ),
    "resnet50": Model("resnet50.onnx", _IMAGENET, tasks.CLASSES, _CNN),
    "efficientnet": Model(
        "efficientnet.onnx", pixels("image", photos, 127 / 255, 128 / 255), tasks.CLASSES, _CNN
    ),
    "yolov8n": Model("yolov8n.onnx", pixels("images", inputs.people, 0, 1), tasks.FACES, _CNN),
    "ppocr": Model("ppocr.onnx", pixels("x", inputs.lines, 0.5, 0.5), tasks.LINES, _CNN),
    "vit": Model(
        "vit.onnx",
        pixels("pixel_values", partial(photos, step=2), 0.5, 0.5),
        tasks.CLASSES,
        _TRANSFORMER,
    ),
    "distilbert": Model(
        "distilbert.onnx", inputs.sentences, tasks.CLASSES, _TRANSFORMER, reads_sentences=True
    ),
    "minilm": Model(
        "minilm.onnx",
        partial(inputs.sentences, has_types=True),
        tasks.SENTENCES,
        ("ort-slimmed", *_TRANSFORMER[1:]),
        reads_sentences=True,
    ),
}
#: The models of wide_export.py.
WIDE = {
    "detr": _wide("detr", tasks.OBJECTS, "ort-static-layers"),
    "wav2vec2": _wide("wav2vec2", tasks.TRANSCRIPTS, "ort-matmul"),
    "piper": _wide("piper", tasks.VOICE, "ort-static-layers"),
    "dinov2": _wide("dinov2", tasks.NEIGHBOURS, "ort-matmul"),
    "e5": _wide("e5", tasks.SEARCH, "ort-matmul"),
    "distilgpt2": _wide("distilgpt2", tasks.TOKENS, "ort-matmul", CachedDecoder),
}
FOLDERS = {name: _encoder_decoder(name) for name in ("whisper", "t5")}
MODELS = {
    **COMMON,
    **WIDE,
    **FOLDERS,
    "genai": Model("genai-fp32", inputs.windows, tasks.TOKENS, ("builder",), Genai),
    # The same decoder without a cache. It serves only to try the verdict.
    "smollm2": Model(
        "smollm2.onnx", inputs.passages, tasks.LIKELIHOOD, ("ort-dynamic", "ort-int4")
    ),
}
