"""The page's plots, as inline SVG whose colours come from the style sheet."""

from __future__ import annotations

import html
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nc_onnx.measure.verdict import INACCURATE_DB
from nc_onnx.report.text import printable

if TYPE_CHECKING:
    from nc_onnx.measure.figures import InputDistribution, LayerErrorReport

_SHOWN_DB = (-20, 60)
_MOST_TICKS = 12


def escape(text: object) -> str:
    """Anything as text that is safe in an element or an attribute."""
    return html.escape(printable(str(text)))


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + min(1, max(0, share)) * (self.end - self.start), 1)


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    opening = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">'
    return f"{opening}{''.join(parts)}</svg>"


def _text(x: float, y: float, text: object, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" class="{style}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path d="M{x1:g} {y1:g}L{x2:g} {y2:g}" class="{style}"/>'


def error_chart(errors: Sequence[LayerErrorReport], blamed: Container[str]) -> str:
    """Own SQNR as dots and accumulated SQNR as a line, over the layers in graph order."""
    values = [v for e in errors for v in (e.own_sqnr_db, e.accumulated_sqnr_db) if v is not None]
    low = max(_SHOWN_DB[0], min(0, 10 * math.floor(min(values) / 10)))
    high = min(_SHOWN_DB[1], max(30, 10 * math.ceil(max(values) / 10)))
    x, y = _Axis(0.5, len(errors) + 0.5, 58, 900), _Axis(low, high, 256, 14)
    parts = []
    for level in range(low, high + 1, 10):
        parts.append(_line(x.start, y(level), x.end, y(level), "grid"))
        more = "≥ " if level == high < max(values) else ""
        parts.append(_text(x.start - 6, y(level) + 4, f"{more}{level} dB", "end"))
    steps = (base * 10**power for power in range(9) for base in (1, 2, 5))
    step = next(step for step in steps if len(errors) <= step * _MOST_TICKS)
    parts.extend(_text(x(number), 276, number) for number in range(step, len(errors) + 1, step))
    parts.append(_text((x.start + x.end) / 2, 296, "layer, in graph order"))
    parts.append(_line(x.start, y(INACCURATE_DB), x.end, y(INACCURATE_DB), "limit"))

    path, pen = "", "M"
    for number, entry in enumerate(errors, 1):
        if entry.accumulated_sqnr_db is not None:
            point = f"{x(number):g} {y(entry.accumulated_sqnr_db):g}"
            path += f"M{point}h0" if pen == "M" else f"L{point}"
        pen = "M" if entry.accumulated_sqnr_db is None else "L"
    parts.append(f'<path d="{path}" class="accumulated"/>')

    radius = min(4.5, max(1.8, 300 / len(errors)))
    labelled = -math.inf, 0.0
    for number, entry in enumerate(errors, 1):
        if entry.own_sqnr_db is None:
            continue
        is_blamed, left, top = entry.name in blamed, x(number), y(entry.own_sqnr_db)
        tip = escape(f"{number}. {entry.name}: {entry.own_sqnr_db:.1f} dB")
        parts.append(
            f'<circle cx="{left:g}" cy="{top:g}" r="{5.5 if is_blamed else radius:.1f}" '
            f'class="{"blamed" if is_blamed else "own"}"><title>{tip}</title></circle>'
        )
        if is_blamed and (left - labelled[0] > 28 or abs(top - labelled[1]) > 14):
            parts.append(_text(left, top + (-10 if top > 30 else 19), number, style="marked"))
            labelled = left, top
    return _svg(920, 302, "SQNR by layer", parts)


def distribution_chart(seen: InputDistribution) -> str:
    """A histogram on a logarithmic scale, so that single outliers show, over the clipping range."""
    limits = [limit for limit in (seen.clip_low, seen.clip_high) if limit is not None]
    x = _Axis(min([seen.low, *limits]), max([seen.high, *limits]), 6, 414)
    y = _Axis(0, math.log1p(max([1, *seen.counts])), 108, 20)
    parts = []
    if limits:
        left, right = x(limits[0]), x(limits[1])
        parts.append(f'<path d="M{left:g} 16H{right:g}V108H{left:g}z" class="range"/>')
        label = f"{limits[0]:.3g} to {limits[1]:.3g}"
        parts.append(_text(min(350, max(70, (left + right) / 2)), 11, label, style="marked"))
    width = (seen.high - seen.low) / max(1, len(seen.counts))
    for index, count in enumerate(seen.counts):
        if count:
            start, middle, end = (seen.low + (index + part) * width for part in (0, 0.5, 1))
            is_clipped = bool(limits) and not limits[0] <= middle <= limits[1]
            thickness = max(1, x(end) - x(start) - 0.6)
            parts.append(
                f'<path d="M{x(start):g} 108V{y(math.log1p(count)):g}h{thickness:.1f}V108z" '
                f'class="{"blamed" if is_clipped else "own"}"/>'
            )
    parts.append(_line(x.start, 108, x.end, 108, "grid"))
    parts.append(_text(x.start, 124, f"{x.low:.3g}", "start"))
    parts.append(_text(x.end, 124, f"{x.high:.3g}", "end"))
    if x.start + 60 < x(0) < x.end - 60:
        parts.append(_text(x(0), 124, 0))
    return _svg(420, 128, "Distribution of the layer's input", parts)
