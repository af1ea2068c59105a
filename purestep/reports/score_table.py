"""Lays out a report's rows as a table, which prints as plain text, Markdown, LaTeX or CSV."""

from dataclasses import dataclass
from typing import Any

from purestep.reports.comparison import SPLITS, Comparison, Row, Statistic
from purestep.reports.summary import Summary
from purestep.utils.tables import (
    csv_text,
    latex_table,
    latex_text,
    markdown_table,
    markdown_text,
    plain_table,
)


@dataclass(frozen=True)
class ScoreTable:
    """A table that is ready to be printed.

    Attributes:
        header: the columns' names.
        rows: the cells as text. A score is its mean over the seeds ± their standard deviation.
        records: the same rows for programs, with each mean and deviation as a number of its own.
        sentences: what stands under the table.
        chosen_row: the index of the row that a summary has chosen.
    """

    header: list[str]
    rows: list[list[str]]
    records: list[dict[str, Any]]
    sentences: list[str]
    chosen_row: int | None = None

    def as_text(self) -> str:
        """Returns the table for a terminal."""
        return "\n".join([plain_table(self.header, self.rows), *self.sentences])

    def as_markdown(self) -> str:
        """Returns the table in Markdown, with a paragraph for each sentence."""
        paragraphs = [markdown_table(self.header, self.rows), *map(markdown_text, self.sentences)]
        return "\n\n".join(paragraphs) + "\n"

    def as_latex(self) -> str:
        """Returns the table in LaTeX, with the sentences as comments."""
        comments = [f"% {latex_text(sentence)}" for sentence in self.sentences]
        return "\n".join([latex_table(self.header, self.rows), *comments]) + "\n"

    def as_csv(self) -> str:
        """Returns the records as CSV."""
        return csv_text(self.records)


FORMATS = {".md": ScoreTable.as_markdown, ".csv": ScoreTable.as_csv, ".tex": ScoreTable.as_latex}


def tabulate_comparison(comparison: Comparison) -> ScoreTable:
    """Returns the table of a `comparison`, which names each row by its runs and shows one split."""
    score_names = list(dict.fromkeys(name for row in comparison.rows for name in row.main_scores))
    header = ["runs", "stage", "split", "examples", "seeds", *score_names]
    cells, records = [], []
    for row in comparison.rows:
        examples = row.count_examples(row.main_split)
        scores = [_format_score(row.main_scores.get(name)) for name in score_names]
        cells.append([row.name, row.stage, row.main_split, str(examples or ""), str(len(row.runs)), *scores])
        records.append(
            {
                "runs": row.name,
                "stage": row.stage,
                "split": row.main_split,
                "seeds": len(row.runs),
                "examples": examples,
                "notes": _join_notes(row),
                **_flatten_scores(row.main_scores),
            }
        )
    _add_notes_column_(header, cells, records)
    return ScoreTable(header, cells, records, [comparison.test.describe()] if comparison.test else [])


def tabulate_summary(summary: Summary, with_every_score: bool = True) -> ScoreTable:
    """Returns the table of a summary, which names each row by its settings and shows val beside test.

    Args:
        summary: what `summarize` has returned.
        with_every_score: False shows only the score that chooses, so that the table fits a terminal.
    """
    columns = _choose_score_columns(summary, with_every_score)
    header = [*summary.rows[0].settings, "stage", "n", *(f"{split} {name}" for split, name in columns)]
    cells, records = [], []
    for row in summary.rows:
        scores = [_format_score(row.scores[split].get(name)) for split, name in columns]
        cells.append([*row.settings.values(), row.stage, str(len(row.runs)), *scores])
        records.append(
            {
                **row.settings,
                "stage": row.stage,
                "n": len(row.runs),
                "notes": _join_notes(row, is_chosen=row is summary.chosen),
                **_flatten_scores(row.scores["val"], prefix="val_"),
                **_flatten_scores(row.scores["test"], prefix="test_"),
                "val_examples": row.count_examples("val"),
                "test_examples": row.count_examples("test"),
            }
        )
    _add_notes_column_(header, cells, records)
    sentences = summary.sentences + _describe_numbers_of_examples(summary.rows)
    chosen_row = summary.rows.index(summary.chosen) if summary.chosen else None
    return ScoreTable(header, cells, records, sentences, chosen_row)


def _choose_score_columns(summary: Summary, with_every_score: bool) -> list[tuple[str, str]]:
    """Returns each column's split and score: the score that chooses, and then the others of one split."""
    columns, further_columns = [], []
    for split in SPLITS:
        names = list(dict.fromkeys(name for row in summary.rows for name in row.scores[split]))
        if names:
            main_name = summary.metric if summary.metric and summary.metric in names else names[0]
            columns.append((split, main_name))
            # Those of test take the place of those of val.
            further_columns = [(split, name) for name in names if name != main_name]
    return columns + further_columns if with_every_score else columns


def _format_score(score: Statistic | None) -> str:
    if score is None:
        return ""
    return f"{score.mean:.4f}" if score.std is None else f"{score.mean:.4f} ± {score.std:.4f}"


def _flatten_scores(scores: dict[str, Statistic], prefix: str = "") -> dict[str, float | None]:
    numbers: dict[str, float | None] = {}
    for name, score in scores.items():
        numbers[f"{prefix}{name}"] = score.mean
        numbers[f"{prefix}{name}_std"] = score.std
    return numbers


def _join_notes(row: Row, is_chosen: bool = False) -> str:
    texts = [note.text for note in row.notes]
    if is_chosen:
        texts.insert(0, "chosen")
    return "; ".join(texts)


def _add_notes_column_(header: list[str], cells: list[list[str]], records: list[dict[str, Any]]) -> None:
    """Appends the records' notes to the printed rows, unless all are empty."""
    if any(record["notes"] for record in records):
        header.append("notes")
        for row_cells, record in zip(cells, records, strict=True):
            row_cells.append(record["notes"])


def _describe_numbers_of_examples(rows: list[Row]) -> list[str]:
    """Returns a sentence on how many examples were scored, if the runs have recorded that."""
    phrases = []
    for split in SPLITS:
        counts = {run.get_evaluation(row.stage, split).get("examples") for row in rows for run in row.runs}
        numbers = [f"{count:,}" for count in sorted(count for count in counts if count)]
        if numbers:
            phrases.append(f"{' or '.join(numbers)} {split} examples")
    return [f"The scores are of {' and '.join(phrases)}."] if phrases else []
