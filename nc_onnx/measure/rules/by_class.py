"""Agreement class by class, so that a rare class counts as much as a common one."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nc_onnx.measure.rules.base import LOST_CLASS, RARE_AGREEMENT, Pair, Tally
from nc_onnx.numerics.grid import Array

#: What the mean over classes counts, for the verdict's reason.
IN_WORDS = "the answers agree, on average over the classes, for"
#: With more classes than this, few have enough answers to be judged on their own.
MOST_CLASSES = 512
# A class counts half if it has this many answers, or this share of all if that is more. Smaller
# ones are mostly specks at the borders of others, which come and go.
_SMALL_CLASS = 5.0
_SMALL_SHARE = 0.001
_USUAL_CLASS_SHARE = 0.85
_BACKGROUND_SHARE = 0.75
# A class is lost if it keeps under this share of its answers, in so many samples that a class which
# changes at five times the tolerance would do so with under this chance.
_LOST_SHARE = 0.25
_LOST_RATE = 5.0
_LOST_CHANCE = 0.002


def class_totals(pair: Pair, classes: Array, width: int, values: Array | None = None) -> Array:
    """Return each sample's count of each class, or its sum of `values`, as [samples, width]."""
    places = pair.owners_of(classes) * width + classes
    return np.bincount(places, values, pair.samples * width).reshape(-1, width).astype(np.float64)


def class_records(pair: Pair, want: Array, got: Array, width: int) -> dict[str, Array]:
    """Return the records that the functions below read, given both models' class for each row."""
    return {
        "wanted": class_totals(pair, want, width),
        "given": class_totals(pair, got, width),
        "kept": class_totals(pair, want, width, want == got),
    }


def mean_over_classes(records: Mapping[str, Array], *, has_background: bool) -> dict[str, Tally]:
    """Return the tallies of the mean over classes of Dice's coefficient, and of the loss.

    Args:
        records: As [samples, classes]: how often the float model "wanted" a class, how often the
            other model has "given" it, and how often both did ("kept"). "noise" is optional, and
            sums the loss of the wanted answers.
        has_background: Whether a class that most positions have is left out, as being no result.
    """
    wanted = records["wanted"].sum(0)
    sizes = (wanted + records["given"].sum(0)) / 2
    votes = sizes / (sizes + max(_SMALL_CLASS, _SMALL_SHARE * sizes.sum()))
    if has_background and _BACKGROUND_SHARE * wanted.sum() < wanted.max() < wanted.sum():
        votes[wanted.argmax()] = 0
    if not votes.any():
        return {}
    weights = _ratio(votes, sizes)
    # The weights add up to as many answers as a plain count of the same precision would have.
    weights *= votes.sum() / (votes @ weights)
    answers = (records["wanted"] + records["given"]) / 2
    tallies = {"agreement": (records["kept"] @ weights, answers @ weights)}
    if "noise" in records and (weights := _ratio(votes, wanted)).any():
        # Changed answers go with the root of the loss, so it is the roots that are averaged.
        roots = np.sqrt(_ratio(records["noise"].sum(0), wanted))
        shares = _ratio(np.average(roots, weights=weights * wanted) * weights, roots)
        tallies["loss"] = (records["noise"] @ shares, records["wanted"] @ weights)
    return tallies


def lost_class(records: Mapping[str, Array], tolerance: float) -> dict[str, Tally]:
    """Return the figure LOST_CLASS, if a class has all but vanished from the answers.

    Args:
        records: As for `mean_over_classes`. "near_ties" is optional, and counts the answers that
            changed where the float model could hardly tell two classes apart.
        tolerance: The share of answers that may change.
    """
    # Positions in one sample change together, so each sample that shows a class is one witness.
    witnesses = np.count_nonzero(records["wanted"], 0)
    kept = _ratio(records["kept"] + records.get("near_ties", 0), records["wanted"]).sum(0)
    suspects = np.flatnonzero(kept < _LOST_SHARE * witnesses)
    if not suspects.size:
        return {}
    from scipy.special import betainc  # It is slow to import, and few models get this far.

    misses = witnesses[suspects] - kept[suspects]
    chances = betainc(misses, kept[suspects] + 1, min(_LOST_RATE * tolerance, 0.5))
    if chances.min() >= _LOST_CHANCE:
        return {}
    each = np.ones(len(records["wanted"]))
    return {LOST_CLASS: (suspects[chances.argmin()] * each, each)}


def _ratio(numerator: Array, denominator: Array) -> Array:
    ratio: Array = np.divide(
        numerator, denominator, out=np.zeros(denominator.shape), where=denominator > 0
    )
    return ratio


def marked(want: Array, got: Array, background: Array) -> Array:
    """Return the weights under which the share of equal labels is Dice's coefficient."""
    weights: Array = (want != background) * 0.5 + (got != background) * 0.5
    return weights


def usual_class(labels: Array) -> Array | None:
    """Return the class of nearly all samples, as with fraud. Always giving it would score well."""
    found, counts = np.unique(labels, return_counts=True)
    is_usual = labels.size and counts.max() > _USUAL_CLASS_SHARE * labels.size
    return found[counts.argmax()] if is_usual else None


def rare_tally(pair: Pair, want: Array, got: Array, usual: Array | None) -> dict[str, Tally]:
    """Return the figure RARE_AGREEMENT, if there is a `usual` class."""
    if usual is None:
        return {}
    return {RARE_AGREEMENT: pair.mean(want == got, marked(want, got, usual))}
