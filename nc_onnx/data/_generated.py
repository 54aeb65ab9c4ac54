"""What a language model writes by itself, as a data source (as in LLM-QAT, Liu et al., 2023)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from nc_onnx.data._derive import complete
from nc_onnx.data._items import Context, Item
from nc_onnx.errors import DataError, ModelError
from nc_onnx.graph.loading import copy_model
from nc_onnx.graph.pieces import leave_weights_in_place
from nc_onnx.graph.spill import is_huge
from nc_onnx.interface.signature import Role
from nc_onnx.progress import track
from nc_onnx.runtime.session import RuntimeOptions, Session

_WINDOWS = 32
_BATCH = 16
_LENGTH = 256
# Without a cache, each token costs a run over all those before it.
_LENGTH_WITHOUT_CACHE = 48
_SHORTEST_CONTEXT = 8


def write_text(
    model: ir.Model, options: RuntimeOptions, context: Context, limit: int | None
) -> Iterator[Item]:
    """Windows that start at a random token, and go on as the model's own odds say."""
    writer = _Writer(model, options, replace(context, notices={}))
    context.notice(
        "The samples are text that the model wrote itself. Real text of the kind that it will "
        "read calibrates it better, and says more about its accuracy."
    )
    rows = context.signature.batch_size or 1
    batch = context.signature.batch_size or min(_BATCH, limit or _BATCH)
    for _ in range(0, _WINDOWS, batch):
        ids = writer.windows(batch)
        for start in range(0, batch, rows):
            yield Item({writer.tokens.name: ids[start : start + rows]}, origin="Generated text")


class _Writer:
    def __init__(self, model: ir.Model, options: RuntimeOptions, context: Context) -> None:
        signature = context.signature
        self._context = context
        if (tokens := signature.tokens) is None or len(tokens.shape or ()) != 2:
            raise _refusal(f"it expects {signature}")
        if others := [spec.name for spec in signature.essential if spec is not tokens]:
            raise _refusal(f"it also needs {others[0]!r}")
        if is_huge(model):
            leave_weights_in_place(model := copy_model(model))
        self.tokens = tokens
        self._session = Session(model, options)
        self._random = np.random.default_rng(0)
        self._fixed = tokens.fixed(1)
        past = [spec.name for spec in signature.with_role(Role.CACHE)]
        can_step = len(past) == len(model.graph.outputs) - 1 and not self._fixed
        self._past = past if can_step else []
        self._vocabulary = self._check_causal(signature.batch_size or 1)

    def _run(self, ids: np.ndarray, cache: dict[str, Any]) -> list[Any]:
        if self._fixed:
            ids = np.pad(ids, ((0, 0), (0, self._fixed - ids.shape[1])))
        given = {self.tokens.name: ids.astype(self.tokens.dtype), **cache}
        return self._session.run(complete(given, self._context))

    def _check_causal(self, batch: int) -> int:
        """The size of the vocabulary, if no token's logits depend on the tokens after it."""
        if self._fixed == 1:
            raise _refusal("it takes one token at a time")
        one, other = (np.asarray(self._run(np.tile([0, n], (batch, 1)), {})[0]) for n in (0, 1))
        if (
            one.ndim != 3
            or one.dtype.kind != "f"
            or one.shape[2] < (self.tokens.table_rows or 0) / 2
        ):
            raise _refusal("its first output is no logits for each token")
        if one.shape[1] > 1 and np.abs(one - other)[:, 0].max() > 1e-3 * np.ptp(one):
            raise _refusal("it looks at later tokens too")
        return min(int(one.shape[2]), self.tokens.table_rows or one.shape[2])

    def windows(self, batch: int) -> np.ndarray:
        ids = self._random.integers(0, self._vocabulary, (batch, 1))
        cache = dict[str, Any]()
        length = _LENGTH if self._past else min(self._fixed or _LENGTH, _LENGTH_WITHOUT_CACHE)
        for place in track(range(length), "Writing text"):
            try:
                logits, *present = self._run(ids[:, -1:] if self._past else ids, cache)
            except ModelError:
                if place < _SHORTEST_CONTEXT:
                    raise
                break  # the model's table of positions ends here
            cache = dict(zip(self._past, present, strict=False))
            scores = logits[:, place if self._fixed else -1, : self._vocabulary]
            chosen = (scores + self._random.gumbel(size=scores.shape)).argmax(1)
            ids = np.column_stack([ids, chosen])
        ids = ids[:, :-1]  # the model has not taken that one
        return np.tile(ids, self._fixed)[:, : self._fixed] if self._fixed else ids


def _refusal(cause: str) -> DataError:
    return DataError(
        f'data="generated" needs a model that predicts the next token from token ids, but {cause}. '
        "Give samples of your own."
    )
