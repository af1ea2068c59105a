"""Leaves out the rows that are marked as bad answers, as those for KTO are."""

from typing import Any

from purestep.data.formats.entries import Annotations
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.utils.errors import join_some, require

_USUAL_COLUMNS = ("kto_tag", "label", "desirable")
_CHAT_FIELDS = {"conversation", "completion"}
_IS_GOOD = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


def leave_out_bad_answers(annotations: Annotations, plan: Plan) -> None:
    """Drops from the `annotations` each item that a column marks as bad, and records that in the `plan`."""
    column = _find_column_of_marks(annotations, plan)
    if column is None:
        return
    count = 0
    for entry in annotations.entries:
        are_good = [_IS_GOOD.get(_spell_mark(row.get(column)), True) for row in entry.columns]
        if not all(are_good):
            count += are_good.count(False)
            entry.keep_items(are_good)
    annotations.entries = [entry for entry in annotations.entries if entry.items]
    plan.take_up_columns("desirable", [column])
    if count:
        plan.warnings.append(
            f"{count:,} row(s) of {plan.path} are left out, since the column {column!r} marks their answers "
            "as bad. If it means something else, give --columns=desirable=."
        )


def _find_column_of_marks(annotations: Annotations, plan: Plan) -> str | None:
    """Returns the column that is stated as `desirable`, or else a usual one if it certainly holds marks.

    A column "label" may also hold classes. That is ruled out only for truth values beside a conversation.
    """
    rows = [row for entry in annotations.entries for row in entry.columns]
    header = dict.fromkeys(name for row in rows for name in row)
    by_plain_name = {plain_name(name): name for name in header}
    stated_columns = plan.settings.columns_of("desirable")
    if stated_columns is None:
        wanted = [name for name in _USUAL_COLUMNS if by_plain_name.get(name) not in plan.used_columns]
    else:
        wanted = [plain_name(name) for name in stated_columns]
    column = next((by_plain_name[name] for name in wanted if name in by_plain_name), None)
    if column is None:
        return None

    marks = {_spell_mark(row.get(column)) for row in rows} - {"none", "nan", ""}
    are_truth_values = marks <= {"true", "false"}
    is_chat = bool(plan.columns.keys() & _CHAT_FIELDS)
    may_be_class = not stated_columns and plain_name(column) == "label"
    if other_values := sorted(marks - _IS_GOOD.keys()):
        require(
            may_be_class and not (is_chat and "false" in marks),
            f"The column {column!r} of {plan.path} should hold true or false, not {join_some(other_values)}. "
            "If it doesn't mark good and bad answers, give --columns=desirable=.",
        )
        return None
    if may_be_class and not (are_truth_values and is_chat):
        if (are_truth_values or is_chat) and not all(_IS_GOOD[mark] for mark in marks):
            plan.add_doubt(
                f"The column {column!r} of {plan.path} could mark which answers are good and which are bad.",
                [f"--columns=desirable={column}", "--columns=desirable="],
            )
        return None
    return column


def _spell_mark(mark: Any) -> str:
    return str(mark).strip().lower().removesuffix(".0")  # pandas writes 1.0 if any mark is missing.
