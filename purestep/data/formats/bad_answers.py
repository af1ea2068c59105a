"""Leaves out the rows that are marked as bad answers, as those for KTO are."""

from itertools import compress
from typing import Any

from purestep.data.formats.entries import Annotations
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.utils.errors import require, some

_USUAL_COLUMNS = ("kto_tag", "label", "desirable")
_CHAT_FIELDS = {"conversation", "completion"}
_MARKS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


def leave_out_bad_answers(annotations: Annotations, plan: Plan) -> None:
    """The marks are in the column that is stated as `desirable`, or else in a usual one.

    A `label` may also be a class. That is certainly not so only for truth values beside a conversation.
    """
    rows = [row for entry in annotations.entries for row in entry.columns]
    stated = plan.stated.columns_of("desirable")
    header = {plain_name(name): name for name in dict.fromkeys(name for row in rows for name in row)}
    usual = [x for x in _USUAL_COLUMNS if header.get(x) not in plan.used_columns]
    wanted = map(plain_name, usual if stated is None else stated)
    name = next((header[x] for x in wanted if x in header), None)
    if name is None:
        return
    marks = {_spell(row.get(name)) for row in rows} - {"none", "nan", ""}
    are_truth_values, is_chat = marks <= {"true", "false"}, bool(plan.columns.keys() & _CHAT_FIELDS)
    may_be_class = not stated and plain_name(name) == "label"
    if others := sorted(marks - _MARKS.keys()):
        require(
            may_be_class and not (is_chat and "false" in marks),
            f"The column {name!r} of {plan.path} should hold true or false, not {some(others)}. If it "
            "doesn't mark good and bad answers, give --columns=desirable=.",
        )
        return
    if may_be_class and not (are_truth_values and is_chat):
        if (are_truth_values or is_chat) and not all(_MARKS[mark] for mark in marks):
            plan.doubt(
                f"The column {name!r} of {plan.path} could mark which answers are good and which are bad.",
                [f"--columns=desirable={name}", "--columns=desirable="],
            )
        return

    plan.columns["desirable"], count = [name], 0
    for entry in annotations.entries:
        are_good = [_MARKS.get(_spell(row.get(name)), True) for row in entry.columns]
        if not all(are_good):
            count += are_good.count(False)
            entry.items, entry.columns = (list(compress(x, are_good)) for x in (entry.items, entry.columns))
    annotations.entries = [entry for entry in annotations.entries if entry.items]
    plan.passed_over = [what for what in plan.passed_over if what != f"the column {name!r}"]
    if count:
        plan.warnings.append(
            f"{count:,} row(s) of {plan.path} are left out, since the column {name!r} marks their answers as "
            "bad. If it means something else, give --columns=desirable=."
        )


def _spell(mark: Any) -> str:
    return str(mark).strip().lower().removesuffix(".0")  # pandas writes 1.0 if any mark is missing.
