"""Logits for the last position only, which is all that generation reads."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from nc_onnx import BaseConfig, ConfigError, register_config
from nc_onnx.plugin import (
    Context,
    NextToken,
    Probe,
    Settings,
    Stage,
    apply_rules,
    next_token_of,
    register_stage,
)

from .rewrites._writing import Writer, hand_over
from .rewrites.unread_rows import SkipUnreadRows

# The pick and the nodes that move it up add at most about this much to the file.
_ADDED_BYTES = 4000
# The key in the graph's `meta` for what the float graph showed, which the quantized one may hide.
_FOUND = "nc_onnx.next_token"


@register_config(algo_name="last_logits", priority=10)
@dataclass(kw_only=True)
class LastLogitsConfig(BaseConfig):
    """Give logits for each row's last real token only. Add it to a quantizing config."""

    def validate(self) -> None:
        self.require(self.white_list == "*", "white_list", "unset: it changes the model's output")


def check_logits(model: ir.Model, settings: Settings, config: BaseConfig) -> None:
    """Raise ConfigError unless the model, or another of its folder, scores tokens."""
    siblings = settings.siblings
    if next_token_of(model) is None and not (siblings and siblings.predict_tokens):
        raise ConfigError(
            "last_logits needs a language model with an output of [batch, tokens, vocabulary], and "
            "there is none. Leave it unset."
        )


@register_stage("last_logits", Stage.ADJUST, check=check_logits)
def find_logits(context: Context, config: LastLogitsConfig) -> None:
    """Find the logits and their mask, while the graph is still float."""
    check_logits(context.model, context.settings, config)
    found = next_token_of(context.model)
    if found is None:
        context.notes.append("It scores no tokens, so its outputs stay whole.")
        context.withdraw(config)
        return
    context.model.graph.meta[_FOUND] = found
    context.finishing_bytes += _ADDED_BYTES
    context.notes.append("It gives logits for the last position only.")


@register_stage("last_logits", Stage.FINISH)
def keep_last_position(context: Context, config: LastLogitsConfig) -> None:
    """Pick the last position of the logits, and move that pick up as far as it goes."""
    found: NextToken | None = context.model.graph.meta.get(_FOUND)
    if found is None:
        return
    probe = context.probe()
    with context.editing() as editor:
        logits = editor.value(found.logits)
        sizes = probe.sizes(logits)
        write = Writer(editor, "last")
        if found.mask is None:
            row = write("Gather", logits, -1, axis=1)
        else:
            places = _last_real_places(write, logits, editor.value(found.mask))
            row = write("GatherND", logits, places, batch_dims=1)
            probe.record(places, sizes and (sizes[0], (1, 1)))
        last = write("Unsqueeze", row, [1])
        hand_over(logits, last, ())
        if last.shape is not None:
            last.shape = ir.Shape([last.shape[0], 1, last.shape[2]])
        _record(probe, sizes, logits, row, last)
        write.finish()
    has_layers_to_spare = sizes is None or sizes[1] != (1, 1)
    if not apply_rules(context, config, [SkipUnreadRows()]) and has_layers_to_spare:
        context.warnings.append(
            "last_logits spares no layer any work here: the pick of the last position cannot move "
            "above the output layer, as when that lies inside an If."
        )


def _last_real_places(write: Writer, logits: ir.Value, mask: ir.Value) -> ir.Value:
    """Return the place of each row's last real token among the new ones, as [batch, 1].

    The mask also covers the cached tokens, and may go on to the end of a preallocated buffer. So
    neither its length nor the cache's tells how many tokens are cached, but its longest row does.
    """
    flags = write("Cast", mask, to=int(ir.DataType.FLOAT))
    last = write("ArgMax", flags, axis=1, select_last_index=1)
    longest = write("Add", write("ReduceMax", last), np.int64(1))
    cached = write("Max", write("Sub", longest, write.sizes(logits, 1, 2)), np.int64(0))
    return write("Max", write("Sub", last, cached), np.int64(0))


def _record(
    probe: Probe,
    sizes: tuple[tuple[int, int], ...] | None,
    logits: ir.Value,
    row: ir.Value,
    last: ir.Value,
) -> None:
    """Tell the probe the shapes around the pick, given the `sizes` that the logits had."""
    probe.record(logits, sizes)
    probe.record(row, sizes and (sizes[0], sizes[2]))
    probe.record(last, sizes and (sizes[0], (1, 1), sizes[2]))
