"""Notices that a numbered set of files lacks some, as after a download that was broken off."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from purestep.data.tables.plan import Plan, either
from purestep.utils import archives
from purestep.utils.errors import UserError, some

# Such as test-00002-of-00004.parquet, whose name may end with a digest, or 00002.tar. Spark
# puts an id after the number.
_WITH_TOTAL = re.compile(r"(.*?)(\d{1,9})[-_]of[-_](\d{1,9})(?:-[0-9a-f]+)?((?:\.\w+)+)")
_WITHOUT_TOTAL = re.compile(r"(.*?)(?<!\d)(\d{3,9})(?:-[0-9a-f-]{36}[\w.-]*)?(\.(?:tar|parquet))")


def require_whole_sets(plan: Plan) -> None:
    """Refuses a folder in which files of a set that was read are missing, unless `--files` chose them."""
    if plan.stated.files or not archives.is_dir(plan.path):
        return
    missing = _find_missing([plan.name(file) for file in plan.files])
    if missing:
        suffixes = sorted({f"*.{plan.name(file).rpartition('.')[2]}" for file in plan.files})
        raise UserError(
            f"{plan.path} lacks files of a numbered set, such as {some(missing[:3])}. Fetch them or, to use "
            f"those that are there, give {either(['--files=' + ','.join(suffixes)])}."
        )


def _find_missing(names: Iterable[str]) -> list[str]:
    """Returns a few missing names of each set. Without a total, only those below the highest number show."""
    sets: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name in names:
        if match := _WITH_TOTAL.fullmatch(name):
            sets[match[1], match[3], match[4]].append(match[2])
        elif match := _WITHOUT_TOTAL.fullmatch(name):
            sets[match[1], "", match[3]].append(match[2])
    # Splits may share one row of numbers, as when shards were dealt out to folders.
    shared = [int(number) for (_, total, _), numbers in sets.items() if not total for number in numbers]
    missing = []
    for (prefix, total, suffix), numbers in sets.items():
        present, width = set(map(int, numbers)), min(map(len, numbers))
        if total:
            first = int(int(total) in present and 0 not in present)
            expected = range(first, first + int(total))
        elif any(number.startswith("0") for number in numbers):  # Others may be years.
            if len(set(shared)) == len(shared):
                present = set(shared)
            expected = range(min(1, *present), max(map(int, numbers)))
        else:
            continue
        lacking = islice((number for number in expected if number not in present), 3)
        missing += [f"{prefix}{x:0{width}}{f'-of-{total}' if total else ''}{suffix}" for x in lacking]
    return missing
