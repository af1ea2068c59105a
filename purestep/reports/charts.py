"""Draws the runs' logged metrics as curves, for the report's page."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import NamedTuple

from purestep.reports.reported_run import ReportedRun
from purestep.store.logs import lines_of
from purestep.store.run_folder import METRICS

_NOT_DRAWN = ("grad_norm/", "weight_norm/", "data_wait", "peak_memory", "skipped")
_MOST_POINTS = 500

Point = tuple[int, float]  # a step and a value


class _Curve(NamedTuple):
    colour: int  # an index into matplotlib's colours
    points: list[Point]


def draw_charts(groups: Sequence[Sequence[ReportedRun]]) -> dict[str, list[tuple[str, str]]]:
    """Returns, for each stage, each metric's name and its chart as an SVG in base64, the main ones first.

    Args:
        groups: the runs to draw. Those of one group share a colour.
    """
    curves: dict[str, dict[str, list[_Curve]]] = defaultdict(lambda: defaultdict(list))
    for colour, group in enumerate(groups):
        for run in group:
            for stage in run.stages:
                for metric, points in _read_points(run, stage).items():
                    curves[stage][metric].append(_Curve(colour, thin_out(points)))
    charts = {}
    for stage, curves_by_metric in curves.items():
        charts[stage] = [(name, _draw(curves_by_metric[name])) for name in _sort_metrics(curves_by_metric)]
    return charts


def thin_out(points: list[Point]) -> list[Point]:
    """Returns about 500 of the `points` at most: both ends, and each interval's lowest and highest.

    That way no spike is lost.
    """
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        interval = points[start : start + size]
        kept |= {min(interval, key=itemgetter(1)), max(interval, key=itemgetter(1))}
    return sorted(kept)


def _read_points(run: ReportedRun, stage: str) -> dict[str, list[Point]]:
    """Returns the points of each metric that is drawn, in the order in which the log first names them."""
    points_by_metric: dict[str, list[Point]] = {}
    for line in lines_of(run.folder.path, METRICS, stage):
        for name, value in line.items():
            if name not in ("stage", "step") and not name.startswith(_NOT_DRAWN):
                points = points_by_metric.setdefault(name, [])
                if type(value) in (int, float):
                    points.append((line["step"], value))
    return {name: points for name, points in points_by_metric.items() if points}


def _sort_metrics(names: Collection[str]) -> list[str]:
    """Returns the names with those first that show the progress best."""
    val_scores = [name for name in names if name.startswith("val/")]  # A task gives its main score first.
    # A policy gradient's loss says nothing about its progress.
    progress = ("reward", "entropy") if "reward" in names else ("loss", "val/loss")
    main_names = [name for name in (*val_scores[:1], *progress, "lr") if name in names]
    return list(dict.fromkeys([*main_names, *val_scores, *names]))


def _draw(curves: list[_Curve]) -> str:
    """Returns one chart as an SVG in base64. Names stay outside of it, in the page's own text."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4, 2.0))
    axes = figure.add_axes((0.2, 0.14, 0.76, 0.78))
    for curve in curves:
        steps, values = zip(*curve.points, strict=True)
        marker = "." if len(steps) < 20 else ""
        axes.plot(steps, values, color=f"C{curve.colour}", marker=marker, linewidth=1.4)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "purestep"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
