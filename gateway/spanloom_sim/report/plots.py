"""Draws time series as SVG with no script. The page's style sheet gives them their colours."""

from collections.abc import Iterator, Sequence
from html import escape
from math import ceil, floor, log10
from typing import Literal

from msgspec import Struct

_WIDTH, _HEIGHT = 960, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 10, 26
_MAX_TICKS = 5
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


class Line(Struct, frozen=True):
    label: str
    values: Sequence[float | None]  # one for factor bin; None leaves a gap
    colour: int


class _Frame(Struct, frozen=True):
    top: float  # of the vertical axis

    def x(self, share: float) -> str:
        return f"{_LEFT + share * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(self, value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - value / self.top * (_HEIGHT - _BOTTOM - _TOP):.1f}"

    def steps(self, values: Sequence[float]) -> list[str]:
        """Returns the points of a step line: one at each end of each bin."""
        bins = len(values)
        return [
            f"{self.x((at + end) / bins)},{self.y(value)}"
            for at, value in enumerate(values)
            for end in (0, 1)
        ]


def time_unit(longest_s: float) -> tuple[str, int]:
    """Returns the name and length of the largest unit that fits three times into `longest_s`."""
    return next(((name, length_s) for name, length_s in _TIME_UNITS if longest_s >= 3 * length_s), ("s", 1))


def plot(
    title: str,
    lines: Sequence[Line],
    end_s: float,
    unit: str,
    style: Literal["stacked", "dots"],
    min_top: float = 0,
) -> str:
    columns = [
        [value or 0 for value in column] for column in zip(*(line.values for line in lines), strict=True)
    ]
    highest = max([min_top, *map(sum if style == "stacked" else max, columns)]) or 1
    step = _tick_step(highest)
    frame = _Frame(ceil(round(highest / step, 6)) * step)
    marks = _areas(frame, lines) if style == "stacked" else _dots(frame, lines)
    legend = (f'<span><i class="c{line.colour}"></i>{escape(line.label)}</span>' for line in lines)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(_axes(frame, step, end_s, unit))}{''.join(marks)}</svg>"
        f'<p class="legend">{"".join(legend)}</p>'
    )


def _tick_step(highest: float) -> float:
    power = 10.0 ** floor(log10(highest / _MAX_TICKS))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * _MAX_TICKS >= highest)


def _axes(frame: _Frame, step: float, end_s: float, unit: str) -> Iterator[str]:
    for tick in range(round(frame.top / step) + 1):
        y = frame.y(tick * step)
        yield f'<line x1="{frame.x(0)}" x2="{frame.x(1)}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{tick * step:,.9g}{unit}</text>'
    name, length_s = time_unit(end_s)
    step = _tick_step(end_s / length_s / 2)
    for tick in range(int(end_s / length_s / step) + 1):
        x = frame.x(tick * step * length_s / end_s)
        yield f'<text x="{x}" y="{_HEIGHT - 6}" text-anchor="middle">{tick * step:,.9g} {name}</text>'


def _areas(frame: _Frame, lines: Sequence[Line]) -> Iterator[str]:
    below = [0.0] * len(lines[0].values) if lines else []
    for line in lines:
        above = [base + (value or 0) for base, value in zip(below, line.values, strict=True)]
        points = " ".join([*frame.steps(above), *reversed(frame.steps(below))])
        tip = f"<title>{escape(line.label)}</title>"
        yield f'<polygon class="c{line.colour}" points="{points}">{tip}</polygon>'
        below = above


def _dots(frame: _Frame, lines: Sequence[Line]) -> Iterator[str]:
    for line in lines:
        for at, value in enumerate(line.values):
            if value is not None:
                x = frame.x((at + 0.5) / len(line.values))
                yield f'<circle class="c{line.colour}" cx="{x}" cy="{frame.y(value)}" r="2.6"/>'
