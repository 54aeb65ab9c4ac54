"""What a model's makers declare about its task, in its folder or in its metadata."""

from __future__ import annotations

import ast
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from nc_onnx.measure.rules.detections import BOX_VALUES


@dataclass(frozen=True)
class Declaration:
    """A statement that the model's outputs of a certain shape are of a certain kind.

    A folder describes the checkpoint, and an export may hold only a part of that, such as its
    encoder. So a declaration applies to an output only if the shape fits.
    """

    kind: str
    #: Where it was read, such as "config.json".
    source: str
    #: The numbers of axes that such an output can have.
    ranks: tuple[int, ...]
    #: The size of `axis`, such as the number of classes, or None if it may have any.
    width: int | None = None
    axis: int = -1
    #: For an embedding: how the tokens' vectors become one, if that is declared.
    pooling: str | None = None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether an output of this shape is one that the declaration speaks of."""
        return len(shape) in self.ranks and self.width in (None, shape[self.axis])


_CONFIG = "config.json"
_CLASSIFIERS = tuple(
    f"For{subject}Classification" for subject in ("Sequence", "Image", "Audio", "Video")
)
_KIND_OF_PROBLEM = {"regression": "numbers", "multi_label_classification": "multilabel"}
_POOLING_MODES = {
    "pooling_mode_cls_token": "first",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "last",
}
# Vision transformers whose pooled output is their class token. A text encoder's is too, but most
# of those that serve search were trained on the mean.
_POOLS_BY_CLASS_TOKEN = ("vit", "deit", "dinov2", "dinov2_with_registers", "clip_vision_model")


def declarations_of(
    model: ir.Model, path: str | os.PathLike[str] | None = None
) -> tuple[Declaration, ...]:
    """Return all that is declared about a model's outputs, the most specific first.

    Args:
        model: The float model, whose metadata is read.
        path: The model's file, whose folder is read. Repositories of the Hugging Face Hub keep
            their models in `onnx/`, and the configuration one folder up.
    """
    found = list(_by_ultralytics(model.metadata_props))
    if path is not None:
        folder = Path(path).absolute().parent
        folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        for reader in (_by_sentence_transformers, _by_transformers):
            found.extend(declared for each in folders for declared in reader(each))
    return tuple(found)


def _read(path: Path, expected: type[Any] = dict) -> Any:
    """Return a JSON file's content. A missing or foreign file declares nothing, and is empty."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return expected()
    return content if isinstance(content, expected) else expected()


def _by_ultralytics(metadata: Mapping[str, str]) -> Iterator[Declaration]:
    if metadata.get("task") not in ("detect", "segment", "pose", "obb"):
        return
    try:
        classes = len(ast.literal_eval(metadata.get("names", "")))
    except (ValueError, SyntaxError, TypeError):
        return
    yield Declaration("detections", "the model's metadata", (3,), BOX_VALUES + classes, axis=1)


def _by_sentence_transformers(folder: Path) -> Iterator[Declaration]:
    for module in _read(folder / "modules.json", list):
        if not isinstance(module, dict) or not str(module.get("type")).endswith(".Pooling"):
            continue
        name = f"{module.get('path')}/{_CONFIG}"
        config = _read(folder / name)
        modes = [mode for key, mode in _POOLING_MODES.items() if config.get(key)]
        if len(modes) == 1:
            width = config.get("word_embedding_dimension")
            yield Declaration("embedding", name, (2, 3), width, pooling=modes[0])


def _by_transformers(folder: Path) -> Iterator[Declaration]:
    config = _read(folder / _CONFIG)
    architectures = config.get("architectures")
    if not isinstance(architectures, list) or not architectures:
        return
    architecture = str(architectures[0])
    yield from _head(architecture, config)
    # The export may have left the head out.
    width = _width(config)
    if width and config.get("is_encoder_decoder"):
        yield Declaration("features", _CONFIG, (3,), width)
    elif architecture.endswith(("Model", "ModelWithProjection", "ForMaskedLM")):
        pooling = "first" if config.get("model_type") in _POOLS_BY_CLASS_TOKEN else None
        for size in filter(None, (width, config.get("projection_dim"))):
            yield Declaration("embedding", _CONFIG, (2, 3), size, pooling=pooling)


def _width(config: Mapping[str, Any]) -> Any:
    """Return the width of the tokens' vectors. A model of two parts, as TrOCR, nests its config."""
    own = encoder if isinstance(encoder := config.get("encoder"), dict) else config
    width = own.get("hidden_size") or own.get("d_model") or own.get("dim")
    decoder = config.get("decoder")
    # The decoder's logits would pass for such vectors too.
    return None if isinstance(decoder, dict) and decoder.get("vocab_size") == width else width


def _head(architecture: str, config: Mapping[str, Any]) -> Iterator[Declaration]:
    """Yield what the head of a transformers class, such as BertForMaskedLM, gives."""
    names = config.get("id2label")
    # transformers leaves the labels out of the file if they are its default two.
    labels = len(names) if isinstance(names, dict) else config.get("num_labels", 2)
    if architecture.endswith(_CLASSIFIERS):
        yield Declaration(_kind_of_classifier(config, labels), _CONFIG, (2,), labels)
    elif architecture.endswith(("ForTokenClassification", "ForAudioFrameClassification")):
        yield Declaration("logits", _CONFIG, (3,), labels)
    elif architecture.endswith("ForSemanticSegmentation"):
        yield Declaration("logits", _CONFIG, (4,), labels, axis=1)
    elif architecture.endswith(("ForQuestionAnswering", "ForMultipleChoice")):
        yield Declaration("logits", _CONFIG, (2,))
    elif architecture.endswith("ForMaskedLM"):
        yield Declaration("logits", _CONFIG, (3,), config.get("vocab_size", 0))
    elif architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        yield Declaration("tokens", _CONFIG, (3,), config.get("vocab_size", 0))
    elif architecture.endswith("ForCTC"):
        yield Declaration("ctc", _CONFIG, (3,), config.get("vocab_size", 0))
    elif architecture.endswith("ForObjectDetection"):
        yield Declaration("objects", _CONFIG, (3,), BOX_VALUES)
    elif architecture.endswith(("ForDepthEstimation", "ForPrediction", "ForRegression")):
        yield Declaration("numbers", _CONFIG, (2, 3, 4))


def _kind_of_classifier(config: Mapping[str, Any], labels: int) -> str:
    problem = str(config.get("problem_type"))
    if problem in _KIND_OF_PROBLEM or labels != 1:
        return _KIND_OF_PROBLEM.get(problem, "logits")
    # transformers trains a single output as a regression, and sentence-transformers as a ranking.
    is_cross_encoder = {"sbert_ce_default_activation_function", "sentence_transformers"} & {*config}
    return "ranking" if is_cross_encoder else "numbers"
