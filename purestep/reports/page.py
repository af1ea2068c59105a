"""One HTML page that holds all of its own pictures, styles and code."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2

from purestep.reports.comparison import Comparison, Reported, in_one_score
from purestep.reports.score_table import Cells, cells, sentences
from purestep.reports.summary import Summary, label, varied_settings
from purestep.store.lineage import is_held_out
from purestep.store.logs import lines_of
from purestep.store.run_folder import METRICS, SAMPLED
from purestep.utils.files import read_json

_NOT_DRAWN = ("grad_norm/", "weight_norm/", "data_wait", "peak_memory", "skipped")
_MOST_POINTS = 500
_SAMPLED_STEPS, _SAMPLED_GROUPS = 5, 3

Curve = tuple[int, list[int], list[float]]  # the index of its colour, its steps and its values


def page(comparison: Comparison, summary: Summary | None = None) -> str:
    """With a `summary`, seeds share a colour, and one run of the chosen setting gives the examples."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True,
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    runs, table = comparison.runs, summary or comparison
    legend = {run.name: [run] for run in runs}
    if summary and len(comparison.groups) > 1:
        legend = dict(zip(map(label, varied_settings(comparison.groups)), comparison.groups, strict=True))
    shown = (summary.chosen.runs if summary.chosen else runs)[:1] if summary else runs
    names = sorted({name for run in runs for name in run.settings})
    settings = {name: [run.value_of(name) for run in runs] for name in names}
    differences = {name: values for name, values in settings.items() if len(set(values)) > 1}
    return environment.get_template("page.html").render(
        title=_folder_name(runs) if summary else ", ".join(run.name for run in runs),
        runs=[run.name for run in runs],
        scores=cells(table),
        chosen_row=summary and next((i for i, x in enumerate(summary.lines) if x is summary.chosen), None),
        sentences=sentences(table),
        each_run=summary and _each_run(runs, differences, summary.metric),
        legend=list(legend),
        charts=_charts(list(legend.values())),
        curve_marks=_curve_marks(runs),
        differences=differences,
        shared={name: values[0] for name, values in settings.items() if name not in differences},
        shown_run=summary and shown[0].name,
        figures=list(_figures(shown)),
        galleries=_galleries(shown),
        sampled=list(_sampled(shown)),
    )


def _folder_name(runs: list[Reported]) -> str:
    return ", ".join(dict.fromkeys(run.folder.path.resolve().parent.name for run in runs))


def _each_run(runs: list[Reported], differences: dict[str, list[str]], metric: str | None) -> Cells:
    """A row for each run, with the scores of its last stage."""
    rows = []
    for index, run in enumerate(runs):
        result = run.result(run.folder.info().stages[-1])
        scores = [(result.get(entry) or {}).get("scores", {}).get(metric) for entry in ("best", "test")]
        rows.append(
            [run.name, *(values[index] for values in differences.values())]
            + ["finished" if result.get("finished") else "unfinished"]
            + ["" if score is None else f"{score:.4f}" for score in scores if metric]
        )
    return [
        "run",
        *differences,
        "status",
        *(f"{split} {metric}" for split in ("val", "test") if metric),
    ], rows


def _charts(groups: list[list[Reported]]) -> dict[str, list[tuple[str, str]]]:
    """For each stage, each metric's name and its picture, with a colour for each group."""
    curves: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for colour, run in ((index, run) for index, group in enumerate(groups) for run in group):
        for stage in run.folder.info().stages:
            lines = list(lines_of(run.folder.path, METRICS, stage))
            for name in dict.fromkeys(name for line in lines for name in line):
                points = [
                    (line["step"], line[name]) for line in lines if type(line.get(name)) in (int, float)
                ]
                if points and name not in ("stage", "step") and not name.startswith(_NOT_DRAWN):
                    steps, values = zip(*thinned(points), strict=True)
                    curves[stage][name].append((colour, list(steps), list(values)))
    return {stage: [(name, _drawn(own[name])) for name in _main_first(own)] for stage, own in curves.items()}


def thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keeps both ends, and each interval's lowest and highest point, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    intervals = (points[start : start + size] for start in range(0, len(points), size))
    extremes = {extreme(each, key=itemgetter(1)) for each in intervals for extreme in (min, max)}
    return sorted({points[0], *extremes, points[-1]})


def _curve_marks(runs: list[Reported]) -> list[tuple[str, str]]:
    """A stage and a sentence, for each run whose validation curves aren't held out."""
    return [
        (stage, f"The val scores of {run.name} are {mark['note']}.")
        for run in runs
        for stage in run.folder.info().stages
        if run.result(stage).get("best") and (mark := run.mark(stage, "val"))
    ]


def _main_first(names: Collection[str]) -> list[str]:
    """A task gives its main score first. A policy gradient's loss says nothing about its progress."""
    scores = [name for name in names if name.startswith("val/")]
    progress = ("reward", "entropy") if "reward" in names else ("loss", "val/loss")
    main = [name for name in (*scores[:1], *progress, "lr") if name in names]
    return list(dict.fromkeys([*main, *scores, *names]))


def _drawn(curves: list[Curve]) -> str:
    """An SVG in base64. Names stay outside of it, in the page's own text."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4, 2.0))
    axes = figure.add_axes((0.2, 0.14, 0.76, 0.78))
    for colour, steps, values in curves:
        axes.plot(steps, values, color=f"C{colour}", marker="." * (len(steps) < 20), linewidth=1.4)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "purestep"}):
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _figures(runs: list[Reported]) -> Iterator[tuple[str, str]]:
    for run in runs:
        for stage in run.folder.info().stages:
            step = (run.result(stage).get("best") or {}).get("step")
            if run.can_show(file := run.folder.path / "figures" / f"{stage}_{step}.png"):
                yield f"{run.name}, {stage}, step {step}", base64.b64encode(file.read_bytes()).decode()


def _sampled(runs: list[Reported]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Some groups of texts from steps that are spread over each stage, with the first and the last."""
    for run in runs:
        for stage in run.folder.info().stages:
            files = (run.folder.path / SAMPLED / stage).glob("[0-9]*.json")
            found = {int(file.stem) for file in files if file.stem.isdecimal()}
            # A step whose file is gone is still among those that were logged.
            logged = {
                line["step"] for line in lines_of(run.folder.path, METRICS, stage) if "no_signal" in line
            }
            steps = sorted(found | logged)
            spread = (index * (len(steps) - 1) // (_SAMPLED_STEPS - 1) for index in range(_SAMPLED_STEPS))
            for step in dict.fromkeys(steps[index] for index in spread if steps):
                title = f"{run.name}, " * (len(runs) > 1) + f"{stage}, step {step}"
                if run.can_show(file := run.folder.sampled_file(stage, step)):
                    yield title, read_json(file)[:_SAMPLED_GROUPS]


def _galleries(runs: list[Reported]) -> list[dict[str, Any]]:
    """One for each set of examples, with a column for each stage of each run that was scored on it."""
    columns: dict[object, dict[str, Any]] = defaultdict(dict)
    for run in runs:
        for stage in run.shown_stages():
            if (details := run.details(stage)) and details["gallery"]:
                same = (
                    details["split"],
                    details.get("usual", details)["score"],
                    len(details["scores"]),
                    run.data.get(details["split"]),
                )
                title = f"{run.name} ({stage})" if len(runs) > 1 else stage
                columns[same][
                    title + ", not held out" * (not is_held_out(run.mark(stage, details["split"])))
                ] = details
    return [_gallery(own) for own in columns.values()]


def _gallery(columns: dict[str, Any]) -> dict[str, Any]:
    columns = dict(zip(columns, in_one_score(list(columns.values())), strict=True))
    first, examples = next(iter(columns.values())), []
    for index, example in enumerate(first["gallery"]):
        texts = [own["gallery"][index]["text"] for own in columns.values()]
        scores = [own["scores"][index] if own["scores"] else None for own in columns.values()]
        change = None if None in scores or len(scores) < 2 else scores[-1] - scores[0]  # type: ignore[operator]
        examples.append(example | {"outputs": list(zip(texts, scores, strict=True)), "change": change})
    total = len(first["scores"]) or None
    return {
        "split": first["split"],
        "score": first["score"],
        "total": total,
        "columns": list(columns),
        "examples": examples,
    }
