"""Items that were picked by their scores, as TopK and NonMaxSuppression pick them."""

from __future__ import annotations

import numpy as np

from nc_onnx.measure.rules.base import Output, OutputRule, Pair, Tally
from nc_onnx.measure.rules.rare import CONFIDENT, SLACK, is_unit
from nc_onnx.numerics.grid import Array

#: An item with more values than this is a vector, and its values are not held to one by one.
WIDEST_RECORD = 8
_FAR = 1e9


class Items(OutputRule):
    """Takes [lists, items, values], and matches each item with the other model's nearest."""

    kind = "set"
    counts = "the chosen items agree (F1) on"
    # The last places of a list go to near-ties, which change at little harm.
    line = 0.10
    needs_whole_ranges = True

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._is_wide = output.examples[0].shape[-1] > WIDEST_RECORD
        rows = _without_padding(output.rows().astype(np.float64))
        self._slack = np.array([_slack(column) for column in rows.T])
        # A detector with a fixed number of places fills the spare ones with doubtful boxes.
        scores = [i for i, c in enumerate(rows.T) if self._slack[i] == SLACK and self._falls(i)]
        has_boxes = scores and not self._is_wide and rows.shape[1] > 4
        self._score = scores[0] if has_boxes and rows[:, scores[0]].max() >= CONFIDENT else None
        # Where every list holds the same items, their order is the result.
        lists = [items for example in output.examples for items in example[..., 0]]
        self._is_ranking = rows.shape[1] == 1 and _are_permutations(lists)
        if self._is_ranking:
            self._slack = np.append(self._slack, SLACK * len(lists[0]))

    def _falls(self, column: int) -> bool:
        return all((np.diff(e[..., column]) <= 0).all() for e in self.output.examples)

    def measure(self, pair: Pair) -> dict[str, Tally]:
        sums = np.array(list(map(self._compare, pair.want, pair.got)))
        held, found, lost, weight = (pair.total(column) for column in sums.T)
        return {"loss": (lost, weight), "agreement": (held / 2, found / 2)}

    def _compare(self, want: Array, got: Array) -> Array:
        want, got = (_without_padding(rows.astype(np.float64)) for rows in (want, got))
        if self._is_ranking:
            want, got = (np.column_stack([rows, np.arange(len(rows))]) for rows in (want, got))
        sums: Array = self._sought(want, got) + self._sought(got, want)
        return sums

    def _sought(self, these: Array, those: Array) -> Array:
        """The items found again and all items, then the loss and its weight."""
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
        # Both the number of items that drop out and their rank grow with the noise's size, so
        # weights that fall with rank make the loss follow its power.
        weights = 2 - (2 * np.arange(len(these)) + 1) / max(1, len(these))
        lost = np.where(distances <= 1, np.square(SLACK * np.minimum(distances, 1)), 1)
        return np.array([np.sum(distances <= 1), len(these), weights @ lost, len(these)])


def _are_permutations(lists: list[Array]) -> bool:
    """Whether the lists all number the items from 0 up, and not all in one order."""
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


def _slack(column: Array) -> float:
    """How far a value may move and be the same: an index not at all, else by a tenth."""
    column = column[np.isfinite(column)]
    if column.size and (column == np.round(column)).all():
        return 1e-3
    return SLACK if not column.size or is_unit(column) else SLACK * float(np.mean(column**2) ** 0.5)
