"""Items that were picked by their scores, as TopK and NonMaxSuppression pick them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from nc_onnx.graph.values import array_of, attribute, direct_source, is_op
from nc_onnx.measure.doubts import GRAVITY
from nc_onnx.measure.figures import Figure, Word
from nc_onnx.measure.rules.audio import is_waveform
from nc_onnx.measure.rules.base import (
    Claim,
    Measurements,
    Output,
    OutputRule,
    Pair,
    complement,
    samples_in,
)
from nc_onnx.measure.rules.detections import (
    BOX_VALUES,
    SAME_OBJECT,
    are_corners,
    corners_of,
    overlaps,
)
from nc_onnx.measure.rules.rare import CONFIDENT, SLACK, is_unit
from nc_onnx.numerics.grid import Array

# An item with more values than this is a vector, and its values are not held to one by one.
_WIDEST_RECORD = 8
_FEWEST_FOR_A_DEVIATION = 8
_FAR = 1e9
# The four columns of a box differ in size by at most the first factor. Whole numbers may be the
# indices along four axes, and must keep to the second.
_MOST_UNEVEN_BOX = 200
_MOST_UNEVEN_PIXELS = 3
_FIRST = "first_agreement"


class Items(OutputRule):
    """Lists of items, as [lists, items, values]. Each is matched with the other model's nearest."""

    kind = "set"
    counts = "the chosen items agree (F1) for"
    # The last places of a list go to near-ties, which change at little harm.
    leeway = 2
    aligns = True
    needs_whole_ranges = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        if output.ndim != 3:
            raise TypeError("that takes lists of numbers")
        self._is_wide = output.examples[0].shape[-1] > _WIDEST_RECORD
        rows = _without_padding(output.rows().astype(np.float64))
        may_hold_boxes = BOX_VALUES <= rows.shape[1] <= _WIDEST_RECORD
        self._are_indices = np.array([_is_index(column) for column in rows.T])
        is_identified = may_hold_boxes or bool(self._are_indices.any())
        self._slack = np.array([_slack(column, is_identified) for column in rows.T])
        # A detector with a fixed number of places fills the spare ones with doubtful boxes.
        scores = [i for i, c in enumerate(rows.T) if self._slack[i] == SLACK and self._falls(i)]
        has_boxes = scores and not self._is_wide and rows.shape[1] > 4
        is_confident = has_boxes and rows[:, scores[0]].max(initial=0) >= CONFIDENT
        self._score = scores[0] if is_confident else None
        self._box = self._find_box(rows) if may_hold_boxes and len(rows) else None
        if self._box is not None:  # Corners that are rounded to whole pixels are no indices.
            for column in range(self._box[0], self._box[0] + BOX_VALUES):
                if self._are_indices[column]:
                    self._slack[column] = SLACK * np.sqrt(np.mean(rows[:, column] ** 2))
        # Where every list holds the same items, their order is the result.
        lists = [items for example in output.examples for items in example[..., 0]]
        self._is_ranking = rows.shape[1] == 1 and _are_permutations(lists)
        if self._is_ranking:
            self._slack = np.append(self._slack, SLACK * len(lists[0]))
        # TopK's indices, with or without their scores, may be a classifier's. Its first one counts.
        is_top_k = _is_from_top_k(output.value) and rows.shape[1] <= 2
        self._has_winner = is_top_k and self._are_indices.any() and not self._is_ranking

    def _find_box(self, rows: Array) -> tuple[int, bool] | None:
        """Return the first of four columns that are a box, and whether they are its corners."""
        sizes = np.sqrt(np.mean(rows**2, 0)) + 1e-12
        are_scores = [is_unit(column) and not _is_index(column) for column in rows.T]
        found = []
        for start in range(rows.shape[1] - BOX_VALUES + 1):
            four = slice(start, start + BOX_VALUES)
            # A score beside three coordinates passes for corners too, but is of another size.
            unevenness = sizes[four].max() / sizes[four].min()
            if self._score in range(start, four.stop) or unevenness > _MOST_UNEVEN_BOX:
                continue
            has_corners = are_corners(rows[:, four])
            if self._are_indices[four].any():
                is_even = unevenness < _MOST_UNEVEN_PIXELS
                is_box = has_corners and is_even and self._are_indices[four].all()
            else:
                has_score = sum(are_scores) > sum(are_scores[four])
                is_box = has_corners or (has_score and (rows[:, four][:, 2:] > 0).all())
            if is_box:
                found.append((not has_corners, unevenness, start))
        if not found:
            return None
        has_sizes, _, start = min(found)
        return start, not has_sizes

    @property
    def task(self) -> str:
        return "a list of chosen items"

    @classmethod
    def claim(cls, outputs: Sequence[Output]) -> Claim | None:
        """The outputs that describe the same items, such as their boxes, scores and classes."""
        groups: dict[object, list[Output]] = {}
        for output in outputs:
            is_list = output.is_selected and not is_waveform(output)
            if output.examples[0].dtype.kind in "fiub" and (is_list or output.kind):
                axis = _item_axis(output)
                shapes = [_as_lists(example, axis).shape for example in output.examples]
                is_record = shapes[0][2] <= _WIDEST_RECORD
                key = tuple(shape[:2] for shape in shapes) if is_record else id(output)
                groups.setdefault(key, []).append(output)
        for group in groups.values():
            source = direct_source(group[0].value)
            # Sorted values move smoothly, and are plain numbers.
            are_sorted_values = is_op(source.producer(), "TopK") and source.index() == 0
            if len(group) > 1 or group[0].kind or not are_sorted_values:
                return Claim(group, partial(_joined, list(map(_item_axis, group))))
        return None

    def _falls(self, column: int) -> bool:
        return all((np.diff(e[..., column]) <= 0).all() for e in self.output.examples)

    def measure(self, pair: Pair) -> Measurements:
        is_alike = pair.want.shape[::2] == pair.got.shape[::2]
        given = pair.got if is_alike else pair.want[:, :0]
        sums = np.array(list(map(self._compare, pair.want, given)))
        held, found, lost, weight = (pair.total(column) for column in sums.T)
        tallies = {"loss": (lost, weight), "agreement": (held / 2, found / 2)}
        if self._has_winner and given.size and pair.want.size:
            is_same = (given[:, 0] == pair.want[:, 0])[:, self._are_indices]
            tallies[_FIRST] = pair.mean(is_same.all(1))
        return tallies

    def _first_word(self, figures: Mapping[str, Figure]) -> Word:
        return self._word(complement(figures[_FIRST])) if _FIRST in figures else "accurate"

    def describe(self, figures: Mapping[str, Figure]) -> str:
        text = super().describe(figures)
        if self._first_word(figures) == "accurate":
            return text
        return f"{text}, and the first of them for {figures[_FIRST]:.1%}"

    def decide(self, figures: Mapping[str, Figure]) -> Word:
        return max(super().decide(figures), self._first_word(figures), key=GRAVITY.__getitem__)

    def _compare(self, want: Array, got: Array) -> Array:
        want, got = (_without_padding(rows.astype(np.float64)) for rows in (want, got))
        if self._is_ranking:
            want, got = (np.column_stack([rows, np.arange(len(rows))]) for rows in (want, got))
        sums: Array = self._sought(want, got) + self._sought(got, want)
        return sums

    def _sought(self, these: Array, those: Array) -> Array:
        """Return the items found again and all items, then the loss and its weight."""
        from scipy.spatial import KDTree  # slow to import, and few models need it

        if self._score is not None:
            these = these[~(these[:, self._score] < CONFIDENT)]
        distances = np.full(len(these), np.inf)
        if len(these) and len(those):
            points, targets = (
                np.nan_to_num(rows / self._slack, nan=_FAR, posinf=_FAR, neginf=-_FAR)
                for rows in (these, those)
            )
            norm, root = (2, np.sqrt(len(self._slack))) if self._is_wide else (np.inf, 1)
            distances = KDTree(targets).query(points, p=norm)[0] / root
            if self._box is not None:
                boxes, others = (corners_of(rows, *self._box) for rows in (these, those))
                for item in np.flatnonzero((distances > 0) & (distances <= 1)):
                    # The slack goes with the picture's size, and a small box can move off in it.
                    is_near = np.abs(targets - points[item]).max(1) <= 1
                    has_area = (boxes[item, 2:] > boxes[item, :2]).all()
                    if has_area and overlaps(boxes[item], others[is_near]).max() < SAME_OBJECT:
                        distances[item] = np.inf
        # Both the number of items that drop out and their rank grow with the noise's size, so
        # weights that fall with rank make the loss follow its power.
        weights = 2 - (2 * np.arange(len(these)) + 1) / max(1, len(these))
        lost = np.where(distances <= 1, np.square(SLACK * np.minimum(distances, 1)), 1)
        return np.array([np.sum(distances <= 1), len(these), weights @ lost, len(these)])


def _is_from_top_k(value: ir.Value) -> bool:
    """Return whether TopK gives the value, or the places at which it is looked up in a table."""
    node = direct_source(value).producer()
    if node is not None and is_op(node, "Gather") and array_of(node.inputs[0]) is not None:
        return node.inputs[1] is not None and _is_from_top_k(node.inputs[1])
    return is_op(node, "TopK")


def _item_axis(output: Output) -> int:
    """Return the axis along which an output lists its items."""
    node = direct_source(output.value).producer()
    shapes = [t.shape for t in output.examples]
    if node is not None and is_op(node, "TopK", "NonZero"):
        return int(attribute(node, "axis", -1)) % output.ndim
    counts = [samples_in(feed, output.signature) for feed in output.feeds]
    declared = output.value.shape
    is_batched = output.ndim > 1 and [shape[0] for shape in shapes] == counts
    # One item in every example looks like a batch of one, but its axis is free and the next is not.
    if is_batched and output.ndim == 2 and declared is not None and len(declared) == 2:
        is_batched = not (output.signature.batch_size and declared.is_dynamic(0))
    axes = range(is_batched, output.ndim)
    varying = [axis for axis in axes if len({shape[axis] for shape in shapes}) > 1]
    free = [a for a in axes if declared and len(declared) == output.ndim and declared.is_dynamic(a)]
    return [*varying, *free, *(a for a in axes if shapes[0][a] != 1), int(is_batched)][0]


def _as_lists(tensor: Array, axis: int) -> Array:
    before = math.prod(tensor.shape[:axis])
    after = math.prod(tensor.shape[axis + 1 :])
    return tensor.reshape(before, tensor.shape[axis], after).astype(np.float64)


def _joined(axes: Sequence[int], tensors: Sequence[Array]) -> Array | None:
    """Return outputs that describe the same items side by side, as [lists, items, values]."""
    if any(tensor.ndim <= axis for tensor, axis in zip(tensors, axes, strict=True)):
        return None
    columns = list(map(_as_lists, tensors, axes))
    is_aligned = len({column.shape[:2] for column in columns}) == 1
    return np.concatenate(columns, 2) if is_aligned else None


def _are_permutations(lists: list[Array]) -> bool:
    """Return whether the lists all number the items from 0 up, and not all in one order."""
    items = np.sort(lists[0]) if lists else np.empty(0)
    is_same = all(np.array_equal(np.sort(each), items) for each in lists)
    is_whole = np.array_equal(items, np.arange(len(items)))
    return is_same and is_whole and any((each != lists[0]).any() for each in lists)


def _without_padding(rows: Array) -> Array:
    if rows.shape[1] == 1:
        # Zero is a real index, so it is padding only where it repeats.
        is_fill = (rows[:, 0] == -1) | ((rows[:, 0] == 0) & (np.sum(rows == 0) > 1))
    else:
        is_fill = np.isin(rows, (0, -1)).all(1) & ((rows != 0).any(1) | (rows.shape[1] > 3))
    real: Array = rows[~is_fill]
    return real


def _is_index(column: Array) -> bool:
    column = column[np.isfinite(column)]
    return bool(column.size and (column == np.round(column)).all())


def _slack(column: Array, is_identified: bool) -> float:
    """Return how far a value may move and be the same: an index not at all, else by a tenth.

    Args:
        column: The float model's values.
        is_identified: Whether an index or a box says which item it is. If not, the tenth is of
            what varies, so that a level hides nothing.
    """
    if _is_index(column):
        return 1e-3
    column = column[np.isfinite(column)]
    if not column.size or (is_unit(column) and column.max() >= CONFIDENT):
        return SLACK
    varies = not is_identified and column.size >= _FEWEST_FOR_A_DEVIATION and np.ptp(column) > 0
    return SLACK * float(column.std() if varies else np.mean(column**2) ** 0.5)
