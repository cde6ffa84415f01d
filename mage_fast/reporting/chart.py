"""The geometry of a line chart, which the template draws as SVG.

Every run writes a report, and a plotting library would add a second or more to each.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

LEFT, RIGHT, TOP, BOTTOM = 52, 388, 10, 190  # of the plot, in a picture of 400 by 215


class Line(NamedTuple):
    label: str
    colour: int
    dash: int
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]  # in the picture's coordinates
    x_ticks: dict[str, float]  # each label's coordinate
    y_ticks: dict[str, float]
    levels: dict[str, float]


def lay_out(title: str, lines: Sequence[Line], levels: dict[str, float]) -> Chart:
    points = [point for line in lines for point in line.points]
    x_ticks = round_ticks(0, max(x for x, _ in points), least_step=1)
    heights = [*(y for _, y in points), *levels.values()]
    y_ticks = round_ticks(min(0, *heights), max(0, *heights))
    across, up = _scale(x_ticks, LEFT, RIGHT), _scale(y_ticks, BOTTOM, TOP)
    return Chart(
        title,
        [line._replace(points=[(across(x), up(y)) for x, y in line.points]) for line in lines],
        {_label(tick): across(tick) for tick in x_ticks},
        {_label(tick): up(tick) for tick in y_ticks},
        {f"{name} {value:.3g}": up(value) for name, value in levels.items()},
    )


def round_ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    high = high if high > low else low + 1
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: list[float], first: float, last: float) -> Callable[[float], float]:
    return lambda value: round(first + (last - first) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _label(value: float) -> str:
    size, suffix = (1e6, "M") if abs(value) >= 1e6 else (1e3, "k") if abs(value) >= 1e4 else (1, "")
    return f"{value / size:z.4g}{suffix}"
