"""Draws the variants' curves, in one panel for each metric.

A line is the mean over seeds, and its band runs from the lowest seed to the highest.
"""

import math
from collections import defaultdict
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from k3mega.tracking.compare.runs import EVAL, Run, Variant
from k3mega.utils.errors import UserError

_MOST_POINTS = 100
_LETTERS_UNDER_A_PANEL = 52
_DASHES = ("-", "--", ":", "-.")


def _points(run: Run, metric: str) -> np.ndarray:
    """Returns [points, 2]: a run's x and y for a metric, sorted by x, without the points whose y is NaN."""
    if metric == EVAL:
        by_context = defaultdict(list)
        for row in run.evaluation["positions"] if run.evaluation else []:
            by_context[row["context"]].append(row["loss"])
        points: Any = [(context, np.mean(losses)) for context, losses in by_context.items()]
    elif metric.startswith("by_layer/"):
        points = list(enumerate(run.steps.latest.get(metric, [])))
    else:
        points = run.steps.history(metric)
    points = np.array(points, dtype=float).reshape(-1, 2)
    points = points[~np.isnan(points[:, 1])]
    return points[np.argsort(points[:, 0])]


def _curve(variant: Variant, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns x [points] and y [seeds, points]. A long history is averaged over neighbouring steps."""
    each = [_points(run, metric) for run in variant.runs]
    shared = reduce(np.intersect1d, (points[:, 0] for points in each))
    table = np.stack([shared, *(points[np.searchsorted(points[:, 0], shared), 1] for points in each)])
    if len(shared) > 2 * _MOST_POINTS:
        table = np.stack([piece.mean(1) for piece in np.array_split(table, _MOST_POINTS, axis=1)], axis=1)
    return table[0], table[1:]


def legend_text(label: str) -> str:
    """Escapes a label for matplotlib, which reads `$` as mathematics, and hides a label that begins with `_`."""
    escaped = label.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def _panel(axes: Axes, variants: list[Variant], metric: str) -> None:
    curves = [_curve(variant, metric) for variant in variants]
    for index, (variant, (x, y)) in enumerate(zip(variants, curves, strict=True)):
        colour = colormaps["tab10"](index % 10)
        dashes = _DASHES[index // 10 % len(_DASHES)]
        label = legend_text(variant.label)
        axes.plot(x, y.mean(0), color=colour, linestyle=dashes, marker="." if len(x) < 40 else "", label=label)
        axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
    values = np.concatenate([y.ravel() for _, y in curves])
    if len(values) and 0 < 20 * values.min() < values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    axes.grid(alpha=0.3)
    if metric == EVAL:
        axes.set_xscale("log", base=2)
        axes.set(title="loss by position, in the newest evaluation", xlabel="tokens of context")
    elif metric.startswith("by_layer/"):
        axes.set(title=f"{metric.removeprefix('by_layer/')}, at the end", xlabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.set(title=metric, xlabel="tokens")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    late = np.concatenate([y[:, len(x) // 8 :].ravel() for x, y in curves])
    if metric.endswith("loss") and len(late) and (room := np.ptp(late) / 20):
        axes.set_ylim(late.min() - room, late.max() + room)  # the first steps' fall would flatten the rest


def draw(variants: list[Variant], metrics: list[str], out: Path) -> None:
    """Writes one picture to `out`, with a panel for each metric and a curve for each variant."""
    columns = 2 if len(metrics) == 4 else min(3, len(metrics))
    rows = math.ceil(len(metrics) / columns)
    figure = Figure(figsize=(max(7, 4.6 * columns), 3.6 * rows + 0.2 * len(variants)), layout="constrained")
    for index, metric in enumerate(metrics, 1):
        _panel(figure.add_subplot(rows, columns, index), variants, metric)
    side_by_side = max(1, _LETTERS_UNDER_A_PANEL * columns // max(len(variant.label) + 8 for variant in variants))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=side_by_side)
    save_picture(figure, out)


def save_picture(figure: Figure, out: Path) -> None:
    """Writes a figure in the format that the file's ending names."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=90, format=out.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise UserError(f"The curves cannot be written to {out}: {error}. Choose another file with --out.") from None
