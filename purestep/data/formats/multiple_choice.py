"""Multiple choice: finds each question's options, and the one that its answer points to."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from purestep.data.formats.entries import Annotations, text_of
from purestep.data.formats.turns import strip_placeholders
from purestep.data.tables.columns import find_columns, plain_name
from purestep.data.tables.csv_rows import parse_cell
from purestep.data.tables.plan import Plan
from purestep.utils.errors import join_some, require

_COLUMNS = {"options": ("options", "choices", "option", "choice", "candidates")}
_LETTERED_COLUMN = re.compile(r"(?:(?:option|choice|answer|opt?)_?)?([a-j])")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")

# The items that have options, each with those.
_Questions = list[tuple[dict[str, Any], list[str]]]


def resolve_choices(annotations: Annotations, plan: Plan) -> None:
    """Lists each question's options below it, and replaces an answer that points to one by its text.

    Args:
        annotations: questions with the other columns of their rows. They are changed in place.
        plan: gets the options' columns and any doubt. If it reads text `as_written`, an answer that is a
            letter stays, and the item also gets the "options".
    """
    items_with_rows: list[tuple[Any, dict[str, Any]]] = []
    for entry in annotations.entries:
        items_with_rows += zip(entry.items, entry.columns, strict=False)
    header = dict.fromkeys(name for _, row in items_with_rows for name in row)
    columns = _find_option_columns([name for name in header if name not in plan.used_columns], plan)
    if not columns:
        return
    questions = []
    for item, row in items_with_rows:
        options = _read_options(row, columns, plan.as_written)
        if any(options):
            questions.append((item, options))
    if not questions and len(columns) == 1:
        _doubt_unlisted_options(columns[0], [row for _, row in items_with_rows], plan)
    # Columns named a and b may be anything, such as the terms of a sum.
    are_bare_letters = plan.settings.columns_of("options") is None and all(len(name) == 1 for name in columns)
    if are_bare_letters and not _do_answers_point_to_options(questions):
        return

    plan.take_up_columns("options", columns)
    for item, row in items_with_rows:
        labels = _read_option_labels(row, columns)
        item["answers"] = [
            ascii_uppercase[labels.index(answer)] if answer in labels else answer
            for answer in item["answers"]
        ]
    if plan.as_written:
        for item, options in questions:
            _add_options(item, options)
        plan.add_note("Each question lists its options. A letter is scored against its option.")
        questions = [(item, options) for item, options in questions if not item.get("is_chat")]
    else:
        for item, options in questions:
            if not _is_listed_in(item["question"], options):
                item["question"] = text_of(item["question"] + _format_options(options), "question")
        plan.add_note("Each question lists its options.")
    _replace_answers(questions, plan)


def _doubt_unlisted_options(column: str, rows: list[dict[str, Any]], plan: Plan) -> None:
    for row in rows:
        cell = row.get(column)
        if isinstance(cell, str) and cell.strip("[] "):
            plan.doubts.append(
                f"The column {column!r} of {plan.path} holds {cell!r:.60}, which is no list of options. "
                "Write it as one, such as ['cat', 'dog'], or pass it over with --columns=options=."
            )
            return


def _replace_answers(questions: _Questions, plan: Plan) -> None:
    reading = _choose_reading(questions, plan)
    if reading == "letters" and plan.as_written:
        return
    for item, options in questions:
        answers = []
        for answer in item["answers"]:
            index = _READINGS[reading](answer, options)
            is_option = 0 <= index < len(options) and options[index]
            answers.append(_spell_option(index, options, plan.as_written) if is_option else answer)
        item["answers"] = answers
    if reading != "texts":
        plan.add_note(
            "An answer that points to an option is replaced by its text. To keep the letters or numbers, "
            "give --columns=options=."
        )


def _index_of_number(answer: str, first: int) -> int:
    return int(answer) - first if answer.isdecimal() else -1


def _index_of_letter(answer: str) -> int:
    match = _LETTER.fullmatch(answer)
    return ascii_uppercase.index(match[1].upper()) if match else -1


# Each way to read an answer gives the index of its option, or one that is out of range.
_READINGS: dict[str, Callable[[str, list[str]], int]] = {
    "texts": lambda answer, options: options.index(answer) if answer in options else -1,
    "numbers from 0": lambda answer, options: _index_of_number(answer, 0),
    "numbers from 1": lambda answer, options: _index_of_number(answer, 1),
    "letters": lambda answer, options: _index_of_letter(answer),
}


def _pair_answers_with_options(questions: _Questions) -> list[tuple[str, list[str]]]:
    return [(answer, options) for item, options in questions for answer in item["answers"]]


def _choose_reading(questions: _Questions, plan: Plan) -> str:
    """Returns the first of `_READINGS` that fits every answer.

    If none does, letters are read as such only where most answers are letters.
    """
    answers = _pair_answers_with_options(questions)
    outcomes = {}  # for each reading that fits, the options that the answers then stand for
    for name, index_of in _READINGS.items():
        if all(0 <= index_of(answer, options) < len(options) for answer, options in answers):
            outcomes[name] = tuple(options[index_of(answer, options)] for answer, options in answers)
    numbers = [answer for answer, options in answers if answer.isdecimal() and answer not in options]
    are_numbers = all(answer.isdecimal() for answer, _ in answers) or 2 * len(numbers) > len(answers)
    # Where the options are 1, 2 and 3 in that order, the answer 2 is plain, whatever else would fit.
    is_plain = "texts" in outcomes and list(outcomes.values()).count(outcomes["texts"]) > 1
    if (len(set(outcomes.values())) > 1 and not is_plain) or (are_numbers and not outcomes):
        readings = list(outcomes) if outcomes else ["numbers from 0", "numbers from 1"]
        plan.doubts.append(
            f"The answers of {plan.path} stand for the options in {join_some(plan.columns['options'])}, but "
            f"it isn't clear whether as {' or as '.join(readings)}. Write each as a letter in brackets, "
            "such as (B), and leave unknown ones blank, or keep them as they are with --columns=options=."
        )
    if outcomes:
        return next(iter(outcomes))
    letters = [answer for answer, _ in answers if _index_of_letter(answer) >= 0]
    return "letters" if 2 * len(letters) > len(answers) else "texts"


def _do_answers_point_to_options(questions: _Questions) -> bool:
    """Returns whether at least half of the answers stand for an option."""
    answers = _pair_answers_with_options(questions)
    pointing = 0
    for answer, options in answers:
        if len(options) <= 2 and answer.isdecimal() and answer not in options:
            continue  # The number may say whether a > b.
        if any(0 <= index_of(answer, options) < len(options) for index_of in _READINGS.values()):
            pointing += 1
    return 2 * pointing >= len(answers)


def _spell_option(index: int, options: list[str], as_written: bool) -> str:
    """Returns the option's text, or its letter where the text would be taken for another's letter."""
    # The listed letters are capitals, so scoring takes an option such as "c" for itself.
    text = options[index]
    is_misleading = as_written and not text.islower() and 0 <= _index_of_letter(text) < len(options)
    return ascii_uppercase[index] if is_misleading else text


def format_pictured_options(row: dict[str, Any], plan: Plan) -> str:
    """Returns the lines that list a row's options if those place images, as MMMU's do, and otherwise "".

    Args:
        row: the row's other columns.
        plan: has the options' columns, if they are stated.
    """
    columns = _find_option_columns([name for name in row if name not in plan.used_columns], plan)
    listing = _format_options(_read_options(row, columns, plan.as_written))
    return listing if strip_placeholders(listing) != listing else ""


def _format_options(options: list[str]) -> str:
    require(len(options) <= len(ascii_uppercase), f"A question has {len(options)} options, and 26 letters.")
    lettered = zip(ascii_uppercase, options, strict=False)
    return "".join(f"\n{letter}. {option}" for letter, option in lettered if option)


def _is_listed_in(question: str, options: list[str]) -> bool:
    for letter, option in zip(ascii_uppercase, options, strict=False):
        text = re.escape(strip_placeholders(option).strip())
        if option and not re.search(rf"\b{letter}[.):]\s*{text}", question):
            return False
    return True


def _add_options(item: dict[str, Any], options: list[str]) -> None:
    """Gives the item its options, and lists them below a plain question that doesn't do so already."""
    item["options"] = options
    if item.get("is_chat") or _is_listed_in(item["question"], options):
        return
    item["question"] += _format_options(options)
    if "turns" in item:
        item["turns"][-1]["content"].append({"type": "text", "text": _format_options(options)})


def _find_option_columns(header: list[str], plan: Plan) -> list[str]:
    stated_columns = plan.settings.columns_of("options")
    columns = [header[index] for index in find_columns(header, _COLUMNS, plan).get("options", [])]
    require(
        columns or not stated_columns,
        f"{plan.path} lacks the options' columns. Its others are {join_some(header, 30)}.",
    )
    if columns or stated_columns is not None:
        return columns
    by_letter = {}
    for name in header:
        if match := _LETTERED_COLUMN.fullmatch(plain_name(name)):
            by_letter[match[1]] = name
    letters = sorted(by_letter)
    is_alphabet = len(letters) > 1 and "abcdefghij".startswith("".join(letters))
    return [by_letter[letter] for letter in letters] if is_alphabet else []


def _read_stored_options(row: dict[str, Any], columns: list[str]) -> Any:
    """Returns the options as they are stored. Those that are objects become an object of lists, as ARC's."""
    if len(columns) != 1:
        return [row.get(name) for name in columns]
    cell = row.get(columns[0])
    if (
        isinstance(cell, list)
        and cell
        and all(isinstance(option, dict) and "text" in option for option in cell)
    ):
        return {key: [option.get(key) for option in cell] for key in cell[0]}
    return parse_cell("options", cell) if isinstance(cell, str) else cell


def _read_option_labels(row: dict[str, Any], columns: list[str]) -> list[str]:
    """Returns the names that the options have in the data, if they have any."""
    stored = _read_stored_options(row, columns)
    labels = stored.get("label") if isinstance(stored, dict) else None
    return list(map(str, labels[: len(ascii_uppercase)])) if isinstance(labels, list) else []


def _read_options(row: dict[str, Any], columns: list[str], as_written: bool) -> list[str]:
    values = _read_stored_options(row, columns)
    if isinstance(values, dict):
        keys = sorted(values, key=lambda key: key.zfill(9) if key.isdecimal() else key)
        values = values.get("text", [values[key] for key in keys])
    if not isinstance(values, list):
        return []
    texts = []
    for value in values:
        is_text = isinstance(value, str | int | float)
        texts.append(text_of(value, "option", numbers=True, as_written=as_written) if is_text else "")

    # If all options start with their letters already, those are taken off.
    without_letters = []
    for letter, text in zip(ascii_uppercase, texts, strict=False):
        if match := re.match(rf"\(?{letter}[.):]\s*(?=\S)", text):
            without_letters.append(text[match.end() :])
    return without_letters if 1 < len(texts) == len(without_letters) else texts
