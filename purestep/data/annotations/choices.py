"""Multiple choice: finds each question's options, and the one that its answer points to."""

import re
from string import ascii_uppercase
from typing import Any

from purestep.base.errors import require, some
from purestep.data.annotations.entries import Annotations, text_of
from purestep.data.reading.columns import find_columns, plain_name
from purestep.data.reading.delimited import parsed
from purestep.data.reading.plan import Plan

_COLUMNS = {"options": ("options", "choices", "option", "choice", "candidates")}
_LETTERED = re.compile(r"(?:(?:option|choice|answer|opt)_?)?([a-j])")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")


def resolve_choices(annotations: Annotations, plan: Plan) -> None:
    """Replaces an answer that points to an option by that option's text.

    Read as written, a letter stays, and the question lists the options, which the item also gets.
    """
    rows = [pair for entry in annotations.entries for pair in zip(entry.items, entry.columns, strict=False)]
    header = dict.fromkeys(name for _, row in rows for name in row if name not in plan.used_columns)
    names = _option_columns(list(header), plan)
    if not names:
        return
    asked = [(item, options) for item, row in rows if any(options := _options(row, names, plan.as_written))]
    plan.columns["options"] = names
    plan.passed_over = [each for each in plan.passed_over if each not in [f"the column {x!r}" for x in names]]
    if plan.as_written:
        for item, options in asked:
            _add_options(item, options)
        plan.note("Each question lists its options. A letter is scored against its option.")
        asked = [(item, options) for item, options in asked if not item.get("is_chat")]
    if all(answer in options for item, options in asked for answer in item["answers"]):
        return
    numbers = [(int(x), len(options)) for item, options in asked for x in item["answers"] if x.isdecimal()]
    from_0, from_1 = (all(first <= x < first + count for x, count in numbers) for first in (0, 1))
    are_indices = numbers and len(numbers) == sum(len(item["answers"]) for item, _ in asked)
    if are_indices and from_0 == from_1:
        plan.doubts.append(
            f"The answers of {plan.path} number the options in {some(names)}, but it isn't clear whether "
            "from 0 or from 1. Write them as letters or as text, or keep the numbers with --columns=options=."
        )
    if plan.as_written and not are_indices:
        return
    for item, options in asked:
        pointers = (int(x) - (not from_0) if are_indices else _letter_index(x) for x in item["answers"])
        pairs = zip(item["answers"], pointers, strict=True)
        item["answers"] = [options[i] if 0 <= i < len(options) and options[i] else x for x, i in pairs]
    unseen = "" if plan.as_written else " The model doesn't see the options."
    plan.note(
        f"An answer that points to an option is replaced by its text.{unseen} To keep the letters or "
        "numbers, give --columns=options=."
    )


def _add_options(item: dict[str, Any], options: list[str]) -> None:
    """Lists them below the question, unless that does so already or is a conversation's own text."""
    item["options"] = options
    lettered = [(letter, option) for letter, option in zip(ascii_uppercase, options, strict=False) if option]
    is_listed = all(re.search(rf"\b{x}[.):]\s*{re.escape(text)}", item["question"]) for x, text in lettered)
    if is_listed or item.get("is_chat"):
        return
    require(len(options) <= len(ascii_uppercase), f"A question has {len(options)} options, and 26 letters.")
    listing = "".join(f"\n{letter}. {option}" for letter, option in lettered)
    item["question"] += listing
    if "turns" in item:
        item["turns"][-1]["content"].append({"type": "text", "text": listing})


def _option_columns(header: list[str], plan: Plan) -> list[str]:
    stated = plan.stated.columns_of("options")
    found = [header[index] for index in find_columns(header, _COLUMNS, plan).get("options", [])]
    require(
        found or not stated, f"{plan.path} lacks the options' columns. Its others are {some(header, 30)}."
    )
    if found or stated is not None:
        return found
    lettered = {match[1]: name for name in header if (match := _LETTERED.fullmatch(plain_name(name)))}
    is_alphabet = len(lettered) > 1 and "".join(sorted(lettered)) == "abcdefghij"[: len(lettered)]
    return [lettered[letter] for letter in sorted(lettered)] if is_alphabet else []


def _options(row: dict[str, Any], names: list[str], as_written: bool) -> list[str]:
    values: Any = [row.get(name) for name in names]
    if len(names) == 1:
        cell = parsed("options", values[0]) if isinstance(values[0], str) else values[0]
        values = [cell[key] for key in sorted(cell)] if isinstance(cell, dict) else cell
    if not isinstance(values, list):
        return []
    return [
        text_of(x, "option", numbers=True, as_written=as_written) if isinstance(x, str | int | float) else ""
        for x in values
    ]


def _letter_index(answer: str) -> int:
    match = _LETTER.fullmatch(answer)
    return ascii_uppercase.index(match[1].upper()) if match else -1
