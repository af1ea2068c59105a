"""Multiple choice: finds each question's options, and the one that its answer points to."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from purestep.data.formats.entries import Annotations, text_of
from purestep.data.formats.turns import strip_placeholders
from purestep.data.tables.columns import find_columns, plain_name
from purestep.data.tables.csv_rows import parsed
from purestep.data.tables.plan import Plan
from purestep.utils.errors import require, some

_COLUMNS = {"options": ("options", "choices", "option", "choice", "candidates")}
_LETTERED = re.compile(r"(?:(?:option|choice|answer|opt?)_?)?([a-j])")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")

Asked = list[tuple[dict[str, Any], list[str]]]  # items, each with its options


def resolve_choices(annotations: Annotations, plan: Plan) -> None:
    """Replaces an answer that points to an option by that option's text.

    The question then lists the options. Read as written, a letter stays, and the item also gets the options.
    """
    rows = [pair for entry in annotations.entries for pair in zip(entry.items, entry.columns, strict=False)]
    header = dict.fromkeys(name for _, row in rows for name in row if name not in plan.used_columns)
    names = _option_columns(list(header), plan)
    asked = [(item, options) for item, row in rows if any(options := _options(row, names, plan.as_written))]
    cells = [row.get(names[0]) for _, row in rows] if len(names) == 1 else []
    if not asked and (texts := [cell for cell in cells if isinstance(cell, str) and cell.strip("[] ")]):
        plan.doubts.append(
            f"The column {names[0]!r} of {plan.path} holds {texts[0]!r:.60}, which is no list of options. "
            "Write it as one, such as ['cat', 'dog'], or pass it over with --columns=options=."
        )
    are_bare_letters = plan.stated.columns_of("options") is None and all(len(name) == 1 for name in names)
    if not names or (are_bare_letters and not _point_to_options(asked)):
        return  # Columns named a and b may be anything, such as the terms of a sum.
    plan.columns["options"] = names
    plan.passed_over = [each for each in plan.passed_over if each not in [f"the column {x!r}" for x in names]]
    for item, row in rows:
        labels = _labels(row, names)
        item["answers"] = [ascii_uppercase[labels.index(x)] if x in labels else x for x in item["answers"]]
    if plan.as_written:
        for item, options in asked:
            _add_options(item, options)
        plan.note("Each question lists its options. A letter is scored against its option.")
        asked = [(item, options) for item, options in asked if not item.get("is_chat")]
    else:
        for item, options in asked:
            if not _lists_options(item["question"], options):
                item["question"] = text_of(item["question"] + _list_options(options), "question")
        plan.note("Each question lists its options.")

    reading = _choose_reading(asked, plan)
    if reading == "letters" and plan.as_written:
        return
    for item, options in asked:
        indices = (_READINGS[reading](answer, options) for answer in item["answers"])
        item["answers"] = [
            _spell_option(index, options, plan.as_written)
            if 0 <= index < len(options) and options[index]
            else answer
            for answer, index in zip(item["answers"], indices, strict=True)
        ]
    if reading != "texts":
        plan.note(
            "An answer that points to an option is replaced by its text. To keep the letters or numbers, "
            "give --columns=options=."
        )


def _number_index(answer: str, first: int) -> int:
    return int(answer) - first if answer.isdecimal() else -1


# Each way to read an answer gives the index of its option, or one that is out of range.
_READINGS: dict[str, Callable[[str, list[str]], int]] = {
    "texts": lambda answer, options: options.index(answer) if answer in options else -1,
    "numbers from 0": lambda answer, options: _number_index(answer, 0),
    "numbers from 1": lambda answer, options: _number_index(answer, 1),
    "letters": lambda answer, options: _letter_index(answer),
}


def _choose_reading(asked: Asked, plan: Plan) -> str:
    """Returns the one of `_READINGS` that fits every answer.

    If none does, letters are read as such only where most answers are letters.
    """
    answers = [(answer, options) for item, options in asked for answer in item["answers"]]
    fitting = {}
    for name, index_of in _READINGS.items():
        if all(0 <= index_of(answer, options) < len(options) for answer, options in answers):
            fitting[name] = tuple(options[index_of(answer, options)] for answer, options in answers)
    numbers = sum(answer.isdecimal() and answer not in options for answer, options in answers)
    are_numbers = all(answer.isdecimal() for answer, _ in answers) or 2 * numbers > len(answers)
    # Where the options are 1, 2 and 3 in that order, the answer 2 is plain, whatever else would fit.
    is_plain = "texts" in fitting and list(fitting.values()).count(fitting["texts"]) > 1
    if (len(set(fitting.values())) > 1 and not is_plain) or (are_numbers and not fitting):
        readings = list(fitting) or ["numbers from 0", "numbers from 1"]
        plan.doubts.append(
            f"The answers of {plan.path} stand for the options in {some(plan.columns['options'])}, but it "
            f"isn't clear whether as {' or as '.join(readings)}. Write each as a letter in brackets, such as "
            "(B), and leave unknown ones blank, or keep them as they are with --columns=options=."
        )
    letters = sum(_letter_index(answer) >= 0 for answer, _ in answers)
    return next(iter(fitting), "letters" if 2 * letters > len(answers) else "texts")


def _point_to_options(asked: Asked) -> bool:
    """Returns whether most answers, if there are any, stand for an option."""
    answers = [(answer, options) for item, options in asked for answer in item["answers"]]
    pointing = sum(
        any(0 <= index_of(answer, options) < len(options) for index_of in _READINGS.values())
        for answer, options in answers
        if len(options) > 2 or answer in options or not answer.isdecimal()  # It may say whether a > b.
    )
    return 2 * pointing >= len(answers)


def _spell_option(index: int, options: list[str], as_written: bool) -> str:
    """Returns the option's text, or its letter where the text would be taken for another's letter."""
    # The listed letters are capitals, so scoring takes an option such as "c" for itself.
    text = options[index]
    is_misleading = as_written and not text.islower() and 0 <= _letter_index(text) < len(options)
    return ascii_uppercase[index] if is_misleading else text


def list_pictured_options(row: dict[str, Any], plan: Plan) -> str:
    """Returns the list of a row's options if they place images, as MMMU's do, and otherwise nothing."""
    names = _option_columns([name for name in row if name not in plan.used_columns], plan)
    listing = _list_options(_options(row, names, plan.as_written))
    return listing if strip_placeholders(listing) != listing else ""


def _list_options(options: list[str]) -> str:
    require(len(options) <= len(ascii_uppercase), f"A question has {len(options)} options, and 26 letters.")
    return "".join(f"\n{x}. {option}" for x, option in zip(ascii_uppercase, options, strict=False) if option)


def _lists_options(question: str, options: list[str]) -> bool:
    pairs = zip(ascii_uppercase, options, strict=False)
    patterns = (rf"\b{x}[.):]\s*{re.escape(strip_placeholders(text).strip())}" for x, text in pairs if text)
    return all(re.search(pattern, question) for pattern in patterns)


def _add_options(item: dict[str, Any], options: list[str]) -> None:
    """Lists them below the question, unless that does so already or is a conversation's own text."""
    item["options"] = options
    if item.get("is_chat") or _lists_options(item["question"], options):
        return
    item["question"] += _list_options(options)
    if "turns" in item:
        item["turns"][-1]["content"].append({"type": "text", "text": _list_options(options)})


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


def _cell(row: dict[str, Any], names: list[str]) -> Any:
    """Returns the options as they are stored. Those that are objects become an object of lists, as ARC's."""
    if len(names) != 1:
        return [row.get(name) for name in names]
    cell = row.get(names[0])
    if isinstance(cell, list) and cell and all(isinstance(x, dict) and "text" in x for x in cell):
        return {key: [option.get(key) for option in cell] for key in cell[0]}
    return parsed("options", cell) if isinstance(cell, str) else cell


def _labels(row: dict[str, Any], names: list[str]) -> list[str]:
    """Returns the names that the options have in the data, if they have any."""
    cell = _cell(row, names)
    labels = cell.get("label") if isinstance(cell, dict) else None
    return list(map(str, labels[: len(ascii_uppercase)])) if isinstance(labels, list) else []


def _options(row: dict[str, Any], names: list[str], as_written: bool) -> list[str]:
    values = _cell(row, names)
    if isinstance(values, dict):
        keys = sorted(values, key=lambda key: key.zfill(9) if key.isdecimal() else key)
        values = values.get("text", [values[key] for key in keys])
    if not isinstance(values, list):
        return []
    texts = [
        text_of(x, "option", numbers=True, as_written=as_written) if isinstance(x, str | int | float) else ""
        for x in values
    ]
    matches = [
        re.match(rf"\(?{x}[.):]\s*(?=\S)", text) for x, text in zip(ascii_uppercase, texts, strict=False)
    ]
    if all(matches) and 1 < len(texts) == len(matches):  # They have their letters already.
        return [match.string[match.end() :] for match in matches if match]
    return texts


def _letter_index(answer: str) -> int:
    match = _LETTER.fullmatch(answer)
    return ascii_uppercase.index(match[1].upper()) if match else -1
