"""Coordinates and colors for the report's SVG charts."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from divide_fast.data import Array
from divide_fast.report.embedding_2d import project_on_principal_axes

MAP_SIZE = np.array([720, 560])
MAP_MARGIN = 30
MAX_ASPECT_DISTORTION = 1.3
LEFT, RIGHT, TOP, BOTTOM = 48, 508, 16, 196  # The plot area of a line chart.
MAX_LINE_POINTS = 240


@dataclass(frozen=True)
class LineChart:
    """Points, and ticks as (position, label), in SVG coordinates."""

    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    left: int = LEFT
    right: int = RIGHT
    top: int = TOP
    bottom: int = BOTTOM


def get_color(index: int) -> str:
    """Return a categorical CSS color. Hues advance by the golden angle, at three lightness levels."""
    lightness, chroma = [(0.60, 0.16), (0.73, 0.15), (0.52, 0.13)][index // 2 % 3]
    return f"oklch({lightness} {chroma} {(255 + 137.508 * index) % 360:.0f})"


def scale_to_viewport(positions: Array) -> Array:
    """Rotate the first principal axis onto the x axis, and scale the points to fill MAP_SIZE."""
    rotated = project_on_principal_axes(positions)
    low, high = rotated.min(axis=0), rotated.max(axis=0)
    scale = (MAP_SIZE - 2 * MAP_MARGIN) / np.maximum(high - low, 1e-9)
    scale = np.minimum(scale, MAX_ASPECT_DISTORTION * scale.min())
    return ((rotated - (low + high) / 2) * scale + MAP_SIZE / 2).round(1)


def make_line_chart(x: ArrayLike, y: ArrayLike) -> LineChart | None:
    """Return a chart of `y` over the integers `x`, or None without data. Long series are averaged in bins."""
    series = np.column_stack([x, y]).astype(np.float64)
    series = series[np.isfinite(series).all(axis=1)]
    if not len(series):
        return None
    if len(series) > MAX_LINE_POINTS:
        series = np.array([chunk.mean(axis=0) for chunk in np.array_split(series, MAX_LINE_POINTS)])
    x_positions, x_ticks = _scale_axis(series[:, 0], LEFT, RIGHT, min_step=1)
    y_positions, y_ticks = _scale_axis(series[:, 1], BOTTOM, TOP, min_step=1e-4)
    return LineChart(list(zip(x_positions, y_positions, strict=True)), x_ticks, y_ticks)


def _scale_axis(values: Array, start: int, end: int, min_step: float) -> tuple[list[float], list[tuple[float, str]]]:
    """Return the positions of `values` between `start` and `end`, and round ticks that enclose them."""
    raw_step = max(np.ptp(values) / 6, min_step)
    magnitude = 10.0 ** math.floor(math.log10(raw_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= raw_step)
    first_tick = math.floor(values.min() / step)
    ticks = np.arange(first_tick, max(math.ceil(values.max() / step), first_tick + 1) + 1) * step

    def to_positions(numbers: Array) -> list[float]:
        return np.interp(numbers, ticks[[0, -1]], [start, end]).round(1).tolist()

    return to_positions(values), list(zip(to_positions(ticks), (f"{tick:,.8g}" for tick in ticks), strict=True))
