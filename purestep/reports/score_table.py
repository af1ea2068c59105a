"""A comparison's scores, or their summary, for a terminal or as Markdown, CSV or LaTeX."""

from purestep.reports.comparison import Comparison, Statistics
from purestep.reports.summary import Line, Summary
from purestep.utils.markup import latex_table, latex_text, markdown_table, markdown_text, plain_table
from purestep.utils.tables import csv_text

Cells = tuple[list[str], list[list[str]]]  # the header and the rows


def cells(comparison: Comparison | Summary) -> Cells:
    """A score is its mean over the seeds ± their standard deviation."""
    if isinstance(comparison, Summary):
        return _summary_cells(comparison, every_score=True)
    names = list(dict.fromkeys(name for row in comparison.rows for name in row.scores))
    has_notes = any(row.notes for row in comparison.rows)
    rows = [
        [row.name, row.stage, row.split, str(row.examples() or ""), str(len(row.runs))]
        + [_shown(row.scores, name) for name in names]
        + ["; ".join(row.notes)] * has_notes
        for row in comparison.rows
    ]
    return ["runs", "stage", "split", "examples", "seeds", *names, *["notes"] * has_notes], rows


def _summary_cells(summary: Summary, every_score: bool) -> Cells:
    """The score that chooses comes first. `every_score` adds the others of the test split, or else of val."""
    lines = summary.lines
    names = {
        split: list(dict.fromkeys(name for line in lines for name in getattr(line, split)))
        for split in ("val", "test")
    }
    columns = [
        (split, next((name for name in own if name == summary.metric), own[0]))
        for split, own in names.items()
        if own
    ]
    if every_score:
        split = "test" if names["test"] else "val"
        columns = list(dict.fromkeys([*columns, *((split, name) for name in names[split])]))
    notes = [_notes(summary, line) for line in lines]
    rows = [
        [*line.settings.values(), line.stage, str(len(line.runs))]
        + [_shown(getattr(line, split), name) for split, name in columns]
        + [own] * any(notes)
        for line, own in zip(lines, notes, strict=True)
    ]
    return [*lines[0].settings, "stage", "n", *map(" ".join, columns), *["notes"] * any(notes)], rows


def _notes(summary: Summary, line: Line) -> str:
    return "; ".join([*["chosen"] * (line is summary.chosen), *line.notes])


def _shown(scores: Statistics, name: str) -> str:
    if name not in scores:
        return ""
    mean, spread = scores[name]
    return f"{mean:.4f}" if spread is None else f"{mean:.4f} ± {spread:.4f}"


def sentences(comparison: Comparison | Summary) -> list[str]:
    """What stands under the table."""
    if isinstance(comparison, Summary):
        return [*comparison.sentences, *_count_examples(comparison)]
    return [comparison.test.sentence()] if comparison.test else []


def _count_examples(summary: Summary) -> list[str]:
    phrases = []
    for split in ("val", "test"):
        counts = {run.count_examples(line.stage, split) for line in summary.lines for run in line.runs}
        if known := sorted(filter(None, counts)):
            phrases.append(f"{' or '.join(f'{count:,}' for count in known)} {split} examples")
    return [f"The scores are of {' and '.join(phrases)}."] if phrases else []


def as_text(summary: Summary) -> str:
    return "\n".join([plain_table(*_summary_cells(summary, every_score=False)), *sentences(summary)])


def as_markdown(comparison: Comparison | Summary) -> str:
    return f"{markdown_table(*cells(comparison))}\n" + "".join(
        f"\n{markdown_text(x)}\n" for x in sentences(comparison)
    )


def as_latex(comparison: Comparison | Summary) -> str:
    return f"{latex_table(*cells(comparison))}\n" + "".join(
        f"% {latex_text(x)}\n" for x in sentences(comparison)
    )


def as_csv(comparison: Comparison | Summary) -> str:
    """With each mean and deviation as a number in a column of its own."""
    if isinstance(comparison, Summary):
        return csv_text(
            [
                {**line.settings, "stage": line.stage, "n": len(line.runs), "notes": _notes(comparison, line)}
                | _numbers(line.val, "val_")
                | _numbers(line.test, "test_")
                | {f"{x}_examples": line.runs[0].count_examples(line.stage, x) for x in ("val", "test")}
                for line in comparison.lines
            ]
        )
    return csv_text(
        [
            {"runs": row.name, "stage": row.stage, "split": row.split, "seeds": len(row.runs)}
            | {"examples": row.examples(), "notes": "; ".join(row.notes), **_numbers(row.scores)}
            for row in comparison.rows
        ]
    )


def _numbers(scores: Statistics, prefix: str = "") -> dict[str, float | None]:
    return {
        f"{prefix}{name}{ending}": x
        for name, pair in scores.items()
        for ending, x in zip(("", "_std"), pair, strict=True)
    }
