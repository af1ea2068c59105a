"""Fills `page.html`: one page about runs, which holds all of its own pictures, styles and code."""

import base64
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from purestep.reports.charts import draw_charts
from purestep.reports.comparison import SPLITS, Comparison, use_common_score
from purestep.reports.reported_run import UNTUNED, ReportedRun
from purestep.reports.score_table import ScoreTable
from purestep.reports.summary import Summary, find_varied_settings, format_settings
from purestep.store.lineage import is_held_out
from purestep.store.logs import lines_of
from purestep.store.run_folder import METRICS, SAMPLED
from purestep.utils.files import read_json

# Of the texts that training has sampled, the page shows so many steps, and so many prompts of each.
_SAMPLED_STEPS = 5
_SAMPLED_GROUPS = 3


def render_page(comparison: Comparison, summary: Summary | None, table: ScoreTable) -> str:
    """Returns the page's HTML, with the runs' scores, curves, settings and examples.

    Args:
        comparison: the runs.
        summary: their summary, for a folder of runs. Seeds then share a colour, and one run of the chosen
            setting gives the examples.
        table: the table of the summary, or else of the comparison.
    """
    runs = comparison.runs
    names = sorted({name for run in runs for name in run.settings})
    settings = {name: [run.definition.value_of(name) for run in runs] for name in names}
    differences = {name: values for name, values in settings.items() if len(set(values)) > 1}

    title = ", ".join(run.name for run in runs)
    runs_by_label = {run.name: [run] for run in runs}
    example_runs, table_of_runs = runs, None
    if summary:
        title = ", ".join(dict.fromkeys(run.folder.path.resolve().parent.name for run in runs))
        if len(comparison.groups) > 1:
            labels = map(format_settings, find_varied_settings(comparison.groups))
            runs_by_label = dict(zip(labels, comparison.groups, strict=True))
        example_runs = summary.chosen.runs[:1] if summary.chosen else runs[:1]
        table_of_runs = _tabulate_runs(runs, differences, summary.metric)

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title,
        runs=[run.name for run in runs],
        scores=table,
        table_of_runs=table_of_runs,
        legend=list(runs_by_label),
        charts=draw_charts(list(runs_by_label.values())),
        curve_warnings=_list_curve_warnings(runs),
        differences=differences,
        common_settings={name: values[0] for name, values in settings.items() if name not in differences},
        example_run=example_runs[0].name if summary else None,
        figures=_read_figures(example_runs),
        galleries=_make_galleries(example_runs),
        sampled=_read_sampled_texts(example_runs),
    )


def _tabulate_runs(
    runs: list[ReportedRun], differences: dict[str, list[str]], metric: str | None
) -> tuple[list[str], list[list[str]]]:
    """Returns a header, and a row for each run with its settings and the scores of its last stage."""
    header = ["run", *differences, "status"]
    if metric:
        header += [f"{split} {metric}" for split in SPLITS]
    rows = []
    for index, run in enumerate(runs):
        stage = run.stages[-1]
        cells = [run.name, *(values[index] for values in differences.values())]
        cells.append("finished" if run.is_finished(stage) else "unfinished")
        if metric:
            scores = [run.get_scores(stage, split).get(metric) for split in SPLITS]
            cells += ["" if score is None else f"{score:.4f}" for score in scores]
        rows.append(cells)
    return header, rows


def _list_curve_warnings(runs: list[ReportedRun]) -> list[tuple[str, str]]:
    """Returns a stage and a sentence for each run whose validation curves aren't held out."""
    warnings = []
    for run in runs:
        for stage in run.stages:
            mark = run.get_mark(stage, "val") if run.get_evaluation(stage, "val") else None
            if mark:
                warnings.append((stage, f"The val scores of {run.name} are {mark['note']}."))
    return warnings


def _read_figures(runs: list[ReportedRun]) -> list[tuple[str, str]]:
    """Returns a title and a PNG in base64 for each best checkpoint that has a figure, as a GAN's has."""
    figures = []
    for run in runs:
        for stage in run.stages:
            step = run.get_evaluation(stage, "val").get("step")
            file = run.folder.path / "figures" / f"{stage}_{step}.png"
            if run.can_show(file):
                figures.append(
                    (f"{run.name}, {stage}, step {step}", base64.b64encode(file.read_bytes()).decode())
                )
    return figures


def _read_sampled_texts(runs: list[ReportedRun]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Returns a title and some prompts with their sampled texts, for a few steps of each stage."""
    sections = []
    for run in runs:
        prefix = f"{run.name}, " if len(runs) > 1 else ""
        for stage in run.stages:
            for step in _choose_sampled_steps(run, stage):
                file = run.folder.sampled_file(stage, step)
                if run.can_show(file):
                    sections.append((f"{prefix}{stage}, step {step}", read_json(file)[:_SAMPLED_GROUPS]))
    return sections


def _choose_sampled_steps(run: ReportedRun, stage: str) -> list[int]:
    """Returns steps with sampled texts that are spread over the stage, with the first and the last."""
    files = (run.folder.path / SAMPLED / stage).glob("[0-9]*.json")
    stored = {int(file.stem) for file in files if file.stem.isdecimal()}
    # A step whose file is gone is still among those that were logged.
    logged = {line["step"] for line in lines_of(run.folder.path, METRICS, stage) if "no_signal" in line}
    steps = sorted(stored | logged)
    if not steps:
        return []
    positions = {index * (len(steps) - 1) // (_SAMPLED_STEPS - 1) for index in range(_SAMPLED_STEPS)}
    return [steps[position] for position in sorted(positions)]


def _make_galleries(runs: list[ReportedRun]) -> list[dict[str, Any]]:
    """Returns a gallery for each set of examples, with a column for each stage that was scored on it."""
    columns_by_examples: dict[object, dict[str, Any]] = defaultdict(dict)
    for run in runs:
        stages = [UNTUNED, *run.stages] if run.get_result(UNTUNED) else run.stages
        for stage in stages:
            details = run.read_details(stage)
            if not (details and details["gallery"]):
                continue
            split = details["split"]
            title = f"{run.name} ({stage})" if len(runs) > 1 else stage
            if not is_held_out(run.get_mark(stage, split)):
                title += ", not held out"
            score = details.get("usual", details)["score"]
            examples = (split, score, len(details["scores"]), run.split_digests.get(split))
            columns_by_examples[examples][title] = details
    return [_make_gallery(columns) for columns in columns_by_examples.values()]


def _make_gallery(details_by_title: dict[str, Any]) -> dict[str, Any]:
    columns = use_common_score(list(details_by_title.values()))
    examples = []
    for index, example in enumerate(columns[0]["gallery"]):
        texts = [column["gallery"][index]["text"] for column in columns]
        scores: list[Any] = [column["scores"][index] if column["scores"] else None for column in columns]
        change = None if None in scores or len(scores) < 2 else scores[-1] - scores[0]
        examples.append(example | {"outputs": list(zip(texts, scores, strict=True)), "change": change})
    return {
        "split": columns[0]["split"],
        "score": columns[0]["score"],
        "total": len(columns[0]["scores"]),
        "columns": list(details_by_title),
        "examples": examples,
    }
