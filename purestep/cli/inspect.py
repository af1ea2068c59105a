"""Says what a data set holds, and what is wrong with it. It imports torch only for `--model`."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from purestep.cli.data_flags import reading_settings
from purestep.cli.output import Output
from purestep.data.formats.turns import is_trained
from purestep.data.images.regions import Precomputed
from purestep.data.inspection import inspect
from purestep.data.splits import Data
from purestep.data.tables.plan import describe
from purestep.utils.errors import listed

_ADVICE = {
    "broken rows": "A run refuses them. Data.skip_broken=True leaves out those of train.",
    "unreadable images": "A run refuses them. Data.skip_broken=True leaves out those of train.",
    "missing images": "A run leaves out up to 1% of train (Data.max_missing), and refuses any of val or "
    "test. If they lie elsewhere, give --image_dir or --image_path.",
    "examples without a label": "A run refuses a val or test split in which only some have one.",
    "unanswerable questions": "Training refuses them unless ExtractiveQa.unanswerable=True.",
    "images shared between splits": "A run leaves their copies out of training, unless --split_by=row.",
    "questions shared between splits": "A run leaves their copies out of training.",
}


def run(arguments: Namespace) -> Output:
    features = Precomputed(arguments.features) if arguments.features else None
    data = Data(**reading_settings(arguments))
    found = inspect(
        arguments.path.expanduser(), arguments.kind, data, features,
        arguments.max_length, arguments.vocabulary_size,
    )  # fmt: skip
    counted = [f"{found.images:,} images"] * bool(found.images) + [f"{found.items:,} {found.kind}"] * bool(
        found.items
    )
    splits = ", ".join(f"{size:,} in {name}" for name, size in found.splits.items())
    plan = found.plan or {}
    lines = [describe(plan), "The first rows:", *map(_row_line, found.rows)] if plan else []
    example = None
    if arguments.model and not plan.get("doubts"):
        from purestep.tasks.generative.showing import describe_first_example, format_example

        example = describe_first_example(arguments.model, found.kind, arguments.path.expanduser(), data)
        lines.append(format_example(example))
    lines += [
        f"Format: {found.format}, with {' and '.join(counted) or 'nothing usable'}"
        + (f" of {found.classes} classes." if found.classes else "."),
        f"Splits: {splits or 'none'}."
        + " The data names none, so these are held out." * (not found.splits_are_given),
    ]
    if found.lengths:
        line = "Words per caption: {shortest:g} to {longest:g}, median {median:g}."
        if "cut_share" in found.lengths:
            line += " Captioner.max_length={max_length} would cut {cut_share:.1%}."
        lines.append(line.format(**found.lengths))
    for problem in found.problems:
        lines.append(
            f"{problem.kind.capitalize()}: {problem.count:,}. {_ADVICE.get(problem.kind, '')}".strip()
            + listed(problem.examples, 5)
        )
    warnings, doubts = plan.get("warnings", []), plan.get("doubts", [])
    lines += [f"Warning: {warning}" for warning in warnings]
    if doubts:
        lines.append("That is only one of the plausible readings, so a run refuses it.")
    elif not (found.problems or warnings):
        lines.append("No problems.")
    fields = {**asdict(found), "captions": found.items if found.kind == "captions" else 0}
    if example:
        fields["example"] = example
    if doubts:
        logging.getLogger("purestep").error("\n".join(doubts))
    return Output(fields, "\n".join(lines), status=2 if doubts else 0)


def _row_line(row: dict[str, Any]) -> str:
    subject = row["image"] if "image" in row else _shortened(row["context"], 40)
    if row["items"] and isinstance(row["items"][0], dict) and "turns" in row["items"][0]:
        return "\n".join([f"  {subject} ({row['split'] or 'left out'})", *_turn_lines(row["items"][0])])
    items = ", ".join(_shortened(item, 90) for item in row["items"][:2])
    rest = len(row["items"]) - 2
    return f"  {subject} ({row['split'] or 'left out'}) {items}".rstrip() + f" and {rest} more" * (rest > 0)


def _turn_lines(item: dict[str, Any]) -> Iterator[str]:
    for turn in item["turns"]:
        text = "".join(part.get("text", "<image>") for part in turn["content"])
        mark = " (trained)" if is_trained(turn) else " (context)" if turn["role"] == "assistant" else ""
        yield f"    {turn['role']}{mark}: {_shortened(text, 90)}"
    if item["answers"] and item["turns"][-1]["role"] != "assistant":
        yield f"    answers: {_shortened(item['answers'], 90)}"


def _shortened(value: object, width: int) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else f"{text[: width - 3]}..."
