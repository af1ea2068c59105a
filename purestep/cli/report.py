"""`purestep report` writes a page or a table about runs."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from purestep.cli import flags
from purestep.cli.output import Output
from purestep.utils.errors import require_choice

# A file that starts like this is an earlier report, and may be overwritten.
_START_OF_A_REPORT = re.compile(
    rb"\s*<!doctype html>.{0,300}<title>[^<]* purestep</title>"
    rb"|(\| |\\begin\{tabular\}\{l+\}\n\\hline\n)?runs\W+stage\W+split\W+(examples\W+)?seeds"
    rb"|(\\begin\{tabular\}\{l+\}\n\\hline\n)?[^\n]*\bstage\W+n\W+(notes\W+)?(val|test)[ _]",
    re.DOTALL,
)


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument(
        "--metric", metavar="SCORE", help="the validation score that chooses (default: the runs' own)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help=".html, .md, .csv or .tex (default: report.html)",
    )
    flags.add_json(parser)


def run(arguments: Namespace) -> Output:
    """Writes the report on the runs that `arguments` name, and returns its table."""
    from purestep.reports.comparison import compare_runs
    from purestep.reports.page import render_page
    from purestep.reports.reported_run import is_folder_of_runs
    from purestep.reports.score_table import FORMATS, tabulate_comparison, tabulate_summary
    from purestep.reports.summary import summarize
    from purestep.store.output_files import require_free, write_output

    out = arguments.out.expanduser()
    ending = arguments.out.suffix.lower()
    require_choice("The ending of --out", ending, [".html", *FORMATS])
    require_free(out)
    comparison = compare_runs(arguments.runs)
    if arguments.metric or any(map(is_folder_of_runs, arguments.runs)):
        summary = summarize(comparison, arguments.metric)
        table = tabulate_summary(summary)
        printed_table = tabulate_summary(summary, with_every_score=False).as_text()
    else:
        summary = None
        table = tabulate_comparison(comparison)
        printed_table = table.as_markdown()
    content = render_page(comparison, summary, table) if ending == ".html" else FORMATS[ending](table)
    write_output(out, content.encode(errors="replace"), "report", _START_OF_A_REPORT.match)
    fields = {"out": str(out), **comparison.as_json(), "summary": summary.as_json() if summary else None}
    return Output(fields, f"{printed_table}\nThe report lies in {out}")
