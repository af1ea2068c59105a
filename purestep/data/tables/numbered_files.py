"""Notices that a numbered set of files lacks some, as after a download that was broken off."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from purestep.data.tables.plan import Plan, join_flags
from purestep.utils import archives
from purestep.utils.errors import UserError, join_some

# Such as test-00002-of-00004.parquet, whose name may end with a digest, or 00002.tar. Spark
# puts an id after the number.
_WITH_TOTAL = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})(?:-[0-9a-f]+)?((?:\.\w+)+)")
_WITHOUT_TOTAL = re.compile(r"(.*?)(?<!\d)(\d{3,9})(?:-[0-9a-f-]{36}[\w.-]*)?(\.(?:tar|parquet))")


def require_whole_sets(plan: Plan) -> None:
    """Raises a `UserError` if the `plan`'s files are of a set with gaps, unless `--files` chose them."""
    if plan.settings.files or not archives.is_dir(plan.path):
        return
    names = [plan.relative_name(file) for file in plan.files]
    missing = _find_missing_names(names)
    if missing:
        patterns = sorted({f"*.{name.rpartition('.')[2]}" for name in names})
        raise UserError(
            f"{plan.path} lacks files of a numbered set, such as {join_some(missing[:3])}. Fetch them or, to "
            f"use those that are there, give {join_flags(['--files=' + ','.join(patterns)])}."
        )


def _find_missing_names(names: Iterable[str]) -> list[str]:
    """Returns a few missing names of each set. Without a total, only those below the highest number show."""
    numbers_by_set: dict[tuple[str, str, str], list[str]] = defaultdict(list)  # by prefix, total and suffix
    # Splits may share one sequence of numbers, as when tar files were dealt out to folders.
    numbers_without_total = []
    for name in names:
        if match := _WITH_TOTAL.fullmatch(name):
            numbers_by_set[match[1], match[3], match[4]].append(match[2])
        elif match := _WITHOUT_TOTAL.fullmatch(name):
            numbers_by_set[match[1], "", match[3]].append(match[2])
            numbers_without_total.append(int(match[2]))
    is_one_sequence = len(set(numbers_without_total)) == len(numbers_without_total)

    missing = []
    for (prefix, total, suffix), numbers in numbers_by_set.items():
        present = set(map(int, numbers))
        if total:
            first = 1 if int(total) in present and 0 not in present else 0
            expected = range(first, first + int(total))
            suffix = f"-of-{total}{suffix}"
        elif any(number.startswith("0") for number in numbers):  # Others may be years.
            if is_one_sequence:
                present = set(numbers_without_total)
            expected = range(min(1, *present), max(map(int, numbers)))
        else:
            continue
        width = min(map(len, numbers))
        lacking = islice((number for number in expected if number not in present), 3)
        missing += [f"{prefix}{number:0{width}}{suffix}" for number in lacking]
    return missing
