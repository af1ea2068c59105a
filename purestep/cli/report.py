"""Writes a page or a table about runs."""

import re
from argparse import Namespace

from purestep.cli.output import Output
from purestep.reports.comparison import compare, is_folder_of_runs
from purestep.reports.page import page
from purestep.reports.score_table import as_csv, as_latex, as_markdown, as_text
from purestep.reports.summary import summarize
from purestep.store.outputs import require_free, write_output
from purestep.utils.errors import require_choice

_TABLES = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
_START_OF_A_REPORT = re.compile(
    rb"\s*<!doctype html>.{0,300}<title>[^<]* purestep</title>"
    rb"|(\| |\\begin\{tabular\}\{l+\}\n\\hline\n)?runs\W+stage\W+split\W+(examples\W+)?seeds"
    rb"|(\\begin\{tabular\}\{l+\}\n\\hline\n)?[^\n]*\bstage\W+n\W+(notes\W+)?(val|test)[ _]",
    re.DOTALL,
)


def run(arguments: Namespace) -> Output:
    out, ending = arguments.out.expanduser(), arguments.out.suffix.lower()
    require_choice("The ending of --out", ending, [".html", *_TABLES])
    require_free(out)
    comparison = compare(arguments.runs)
    wants_summary = arguments.metric or any(map(is_folder_of_runs, arguments.runs))
    summary = summarize(comparison, arguments.metric) if wants_summary else None
    text = page(comparison, summary) if ending == ".html" else _TABLES[ending](summary or comparison)
    write_output(out, text.encode(errors="replace"), "report", _START_OF_A_REPORT.match)
    fields = {
        "out": str(out),
        "rows": [row.as_json() for row in comparison.rows],
        "test": comparison.test and comparison.test.as_json(),
        "summary": summary and summary.as_json(),
    }
    return Output(
        fields, f"{as_text(summary) if summary else as_markdown(comparison)}\nThe report lies in {out}"
    )
