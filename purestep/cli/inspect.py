"""`purestep inspect` says what a data set holds, and what is wrong with it. Only `--model` loads torch."""

from __future__ import annotations

import json
import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from purestep.cli import flags
from purestep.cli.data_flags import add_data_flags, collect_data_settings
from purestep.cli.output import Output
from purestep.utils.errors import list_some

if TYPE_CHECKING:
    from purestep.data.inspection import Inspection

_KINDS = (
    "captions", "labels", "questions", "conversations", "preferences", "memes", "relations", "images", "text",
    "spans",
)  # fmt: skip
_ADVICE_BY_PROBLEM = {
    "broken rows": "A run refuses them. Data.skip_broken=True leaves out those of train.",
    "unreadable images": "A run refuses them. Data.skip_broken=True leaves out those of train.",
    "missing images": "A run leaves out up to 1% of train (Data.max_missing), and refuses any of val or "
    "test. If they lie elsewhere, give --image_dir or --image_path.",
    "examples without a label": "A run refuses a val or test split in which only some have one.",
    "unanswerable questions": "Training refuses them unless ExtractiveQa.unanswerable=True.",
    "images shared between splits": "A run leaves their copies out of training, unless --split_by=row.",
    "questions shared between splits": "A run leaves their copies out of training.",
}


def add_flags(parser: ArgumentParser) -> None:
    """Adds the command's flags to `parser`."""
    parser.add_argument("path", type=Path, help="a folder or an annotation file, as for --data")
    parser.add_argument("--kind", choices=_KINDS, help="what it holds (default: told from the content)")
    parser.add_argument(
        "--model", metavar="NAME", help="show the first example as this pretrained model gets it"
    )
    parser.add_argument(
        "--features", metavar="PATH", help="precomputed features to look for instead of images"
    )
    parser.add_argument(
        "--max_length",
        type=flags.parse_count,
        metavar="N",
        help="show the fraction of captions that a limit of so many tokens would cut",
    )
    parser.add_argument(
        "--vocabulary_size",
        type=flags.parse_count,
        default=10_000,
        metavar="N",
        help="likewise (default: 10000)",
    )
    flags.add_json(parser)
    add_data_flags(parser)


def run(arguments: Namespace) -> Output:
    """Inspects the data that `arguments` name. The status is 2 if it could be read in several ways."""
    from purestep.data.dataset import Data
    from purestep.data.images.regions import Precomputed
    from purestep.data.inspection import inspect
    from purestep.data.tables.plan import describe_plan

    path = arguments.path.expanduser()
    features = Precomputed(arguments.features) if arguments.features else None
    data = Data(**collect_data_settings(arguments))
    inspection = inspect(
        path, arguments.kind, data, features, arguments.max_length, arguments.vocabulary_size
    )
    plan = inspection.plan or {}
    warnings, doubts = plan.get("warnings", []), plan.get("doubts", [])
    fields = {**asdict(inspection), "captions": inspection.items if inspection.kind == "captions" else 0}

    lines = []
    if plan:
        lines += [describe_plan(plan), "The first rows:", *map(_format_row, inspection.rows)]
    if arguments.model and not doubts:
        from purestep.tasks.generative.example_preview import describe_first_example, format_example

        fields["example"] = describe_first_example(arguments.model, inspection.kind, path, data)
        lines.append(format_example(fields["example"]))
    lines += _describe_contents(inspection)
    for problem in inspection.problems:
        advice = _ADVICE_BY_PROBLEM.get(problem.kind, "")
        heading = f"{problem.kind.capitalize()}: {problem.count:,}. {advice}".strip()
        lines.append(heading + list_some(problem.examples, 5))
    lines += [f"Warning: {warning}" for warning in warnings]
    if doubts:
        lines.append("That is only one of the plausible readings, so a run refuses it.")
        logging.getLogger("purestep").error("\n".join(doubts))
    elif not (inspection.problems or warnings):
        lines.append("No problems.")
    return Output(fields, "\n".join(lines), status=2 if doubts else 0)


def _describe_contents(inspection: Inspection) -> list[str]:
    """Returns the lines on the format, the splits and the captions' lengths."""
    counts = []
    if inspection.images:
        counts.append(f"{inspection.images:,} images")
    if inspection.items:
        counts.append(f"{inspection.items:,} {inspection.kind}")
    contents = " and ".join(counts) or "nothing usable"
    if inspection.classes:
        contents += f" of {inspection.classes} classes"

    sizes = ", ".join(f"{size:,} in {name}" for name, size in inspection.splits.items())
    splits_line = f"Splits: {sizes or 'none'}."
    if not inspection.splits_are_given:
        splits_line += " The data names none, so these are held out."

    lines = [f"Format: {inspection.format}, with {contents}.", splits_line]
    if inspection.lengths:
        template = "Words per caption: {shortest:g} to {longest:g}, median {median:g}."
        if "cut_share" in inspection.lengths:
            template += " Captioner.max_length={max_length} would cut {cut_share:.1%}."
        lines.append(template.format(**inspection.lengths))
    return lines


def _format_row(row: dict[str, Any]) -> str:
    subject = row["image"] if "image" in row else _abbreviate(row["context"], 40)
    heading = f"  {subject} ({row['split'] or 'left out'})"
    items = row["items"]
    if items and isinstance(items[0], dict) and "turns" in items[0]:
        return "\n".join([heading, *_format_conversation(items[0])])
    first_items = ", ".join(_abbreviate(item, 90) for item in items[:2])
    line = f"{heading} {first_items}".rstrip()
    if len(items) > 2:
        line += f" and {len(items) - 2} more"
    return line


def _format_conversation(conversation: dict[str, Any]) -> list[str]:
    from purestep.data.formats.turns import is_trained

    lines = []
    for turn in conversation["turns"]:
        speaker = turn["role"]
        if is_trained(turn):
            speaker += " (trained)"
        elif turn["role"] == "assistant":
            speaker += " (context)"
        text = "".join(part.get("text", "<image>") for part in turn["content"])
        lines.append(f"    {speaker}: {_abbreviate(text, 90)}")
    if conversation["answers"] and conversation["turns"][-1]["role"] != "assistant":
        lines.append(f"    answers: {_abbreviate(conversation['answers'], 90)}")
    if "rejected" in conversation:
        lines.append(f"    rejected: {_abbreviate(conversation['rejected'], 90)}")
    return lines


def _abbreviate(value: object, width: int) -> str:
    """Returns the value as JSON of at most `width` characters."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else f"{text[: width - 3]}..."
