"""Whether a model reads two texts at once, as a cross-encoder does."""

from __future__ import annotations

import onnx_ir as ir

# Models for ranking, entailment and paraphrases give up to a handful of scores, and the narrowest
# embeddings have 64 values.
_MOST_SCORES = 32


def scores_pairs(model: ir.Model) -> bool:
    """Return whether the model's first output is a few scores for a text, or one for each token.

    Such a model ranks or classifies a pair, or marks an answer in it. A model that gives vectors or
    predicts tokens gets the two texts of a pair one at a time.

    Args:
        model: A model that takes token ids.
    """
    shape = model.graph.outputs[0].shape if model.graph.outputs else None
    if shape is None or len(shape) > 2:
        return False
    width = shape[-1] if len(shape) else 1
    return not isinstance(width, int) or width <= _MOST_SCORES
