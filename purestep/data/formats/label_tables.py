"""Reads the ways in which a table gives labels: by name, as 0 or 1 for each class, or several in a cell."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, Fault, as_list, grouped, text_of
from purestep.data.tables.columns import OTHER, Several
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, some

COLUMNS = {**IMAGE_COLUMNS, "label": ("label", "labels", "class", "classes", "category", "class_name")}
_FEW = 0.2
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-\d+)?")
_IS_PRESENT = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "", "none"), False),
}


def read_label_table(table: Table) -> Annotations:
    plan, stated = table.plan, table.plan.stated
    is_unnamed = not table.has({"label": COLUMNS["label"]}) and stated.columns_of("label") is None
    if is_unnamed and (names := _indicator_columns(table)):
        plan.stated = replace(stated, columns={**(stated.columns or {}), "label": names})
    rows = list(table.rows(COLUMNS, ("file", "label")))
    plan.stated = stated
    cells = [row["label"] for _, row in rows if isinstance(row, dict)]
    classes = _indicated_classes(cells, plan)

    def labels(row: dict[str, Any]) -> list[Any]:
        if classes:
            return [[name, True] for name, value in _by_class(row["label"]).items() if _is_present(value)]
        values = [] if row["label"] in (None, "") else as_list(row["label"])
        return [[text_of(value, "label", numbers=True), True] for value in values]

    annotations = grouped(table.format, rows, labels, plan)
    annotations.classes = classes
    plan.has_label_lists |= bool(classes) or any(isinstance(cell, list) for cell in cells)
    return annotations


def settle_repeated_images(annotations: Annotations, plan: Plan) -> None:
    """One image with two labels would make the whole task multi-label, with another loss and score."""
    has_lists = plan.has_label_lists or plan.stated.label_separator not in (None, "none")
    if has_lists and plan.stated.labels_per_image != "one":
        return
    repeated = [entry for entry in annotations.entries if len(dict(entry.items)) > 1]
    described = [f"{entry.file} has the labels {some(list(dict(entry.items)))}" for entry in repeated]
    if plan.stated.labels_per_image == "one":
        annotations.entries = [entry for entry in annotations.entries if len(dict(entry.items)) < 2]
        for entry, problem in zip(repeated, described, strict=True):
            annotations.broken.append(Fault(f"{plan.path}: {problem}.", entry.split, entry.file))
    elif 0 < len(repeated) <= max(1, _FEW * len(annotations.entries)) and not plan.stated.labels_per_image:
        plan.doubt(
            f"{len(repeated):,} of the {len(annotations.entries):,} images in {plan.path} have several "
            f"labels: {described[0]}. That could be a mistake, or a multi-label task.",
            ["--labels_per_image=one", "--labels_per_image=several"],
        )


def drop_hidden_labels(annotations: Annotations, plan: Plan) -> None:
    """A test split whose labels are withheld often has -1 for each, which is then no class."""
    hidden = [entry for entry in annotations.entries if entry.items == [["-1", True]]]
    if hidden and hidden == [entry for entry in annotations.entries if entry.split == "test"]:
        plan.note("Every test label is -1, and no other is, so the test split counts as unlabelled.")
        for entry in hidden:
            entry.items = []


def settle_label_case(annotations: Annotations, plan: Plan) -> None:
    """Gives classes that differ only in case their commonest spelling, if they are said to be one."""
    times = Counter(name for entry in annotations.entries for name, _ in entry.items)
    spellings = defaultdict(list)
    for name in sorted(times, key=lambda name: (-times[name], name)):
        spellings[name.casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if not alike or annotations.classes:
        return
    if plan.stated.label_case is None:
        plan.doubt(
            f"Some classes of {plan.path} differ only in case, and could be one or two: {some(alike)}.",
            ["--label_case=ignore", "--label_case=keep"],
        )
    elif plan.stated.label_case == "ignore":
        for entry in annotations.entries:
            entry.items = [[spellings[name.casefold()][0], counts] for name, counts in entry.items]


def _is_present(value: Any) -> bool | None:
    """None for a value that is no indicator."""
    return _IS_PRESENT.get(str(value).lower())


def _by_class(cell: Any) -> dict[str, Any]:
    if isinstance(cell, Several):
        return cell.by_column
    return {str(index): value for index, value in enumerate(cell)} if isinstance(cell, list) else {}


def _indicator_columns(table: Table) -> list[str]:
    """Those that hold only 0 and 1, in a table with no column that is named like a label."""
    try:
        rows = [
            row
            for _, row in table.trial().rows(IMAGE_COLUMNS | {OTHER: ()}, ["file"])
            if isinstance(row, dict)
        ]
    except UserError:
        return []
    others = [row.get(OTHER, {}) for row in rows]
    columns = {name: {_is_present(own.get(name)) for own in others} for name in (others[0] if others else ())}
    names = [name for name, values in columns.items() if None not in values]
    if len(names) < 2 or not any(True in columns[name] for name in names):
        return []
    if rest := [name for name in columns if name not in names and name not in ("id", "Unnamed: 0")]:
        table.plan.doubt(
            f"The labels of {table.path} could be its columns of 0 and 1, or another column.",
            [
                f"--columns={','.join(f'label={name}' for name in names)}",
                *(f"--columns=label={x}" for x in rest[:3]),
            ],
        )
    return names


def _indicated_classes(cells: list[Any], plan: Plan) -> list[str]:
    """The classes, if every row has a value for each: in columns, or in a list of one length."""
    rows = list(map(_by_class, cells))
    if not rows or len(rows[0]) < 2 or any(row.keys() != rows[0].keys() for row in rows):
        return []
    classes = list(rows[0])
    values = [str(value) for row in rows for value in row.values() if value not in (None, "")]
    if odd := [value for value in values if _is_present(value) is None]:
        are_scores = all(map(_NUMBER.fullmatch, odd)) and any(x == "-1" or x.startswith("0.") for x in odd)
        if are_scores or 4 * len(odd) <= len(values):
            plan.doubts.append(
                f"{plan.path} seems to have a 0 or a 1 for each class, but it also has {odd[0]!r}. Correct "
                "such cells, or name the one column that holds the class with --columns=label=NAME."
            )
        return []
    plan.note(f"A 1 marks the image's class among {some(classes)}.")
    return classes


def separate_labels(annotations: Annotations, plan: Plan) -> None:
    """Splits at the stated separator. Without one, it is a doubt if the labels look joined."""
    separator = {"space": " ", "comma": ","}.get(name := plan.stated.label_separator or "", name)
    if separator and separator != "none":
        for entry in annotations.entries:
            parts = (part.strip() for label, _ in entry.items for part in label.split(separator))
            entry.items = [[part, True] for part in parts if part]
    labels = {label for entry in annotations.entries for label, _ in entry.items}
    for name, mark in () if separator else {"|": "|", ";": ";", "comma": ",", "space": " "}.items():
        joined = {
            label: own for label in sorted(labels) if len(own := list(map(str.strip, label.split(mark)))) > 1
        }
        words = {part for own in joined.values() for part in own} | (labels - joined.keys())
        # "red circle" and "blue square" recombine their words too, but always the same number of them.
        do_vary = len(joined) < len(labels) or len(set(map(len, joined.values()))) > 1
        example = next((label for label, own in joined.items() if labels.issuperset(own)), None)
        if example or (joined and do_vary and len(words) < len(labels)):
            plan.doubt(
                f"{example or next(iter(joined))!r} in {plan.path} could be several labels, or one class.",
                [f"--label_separator={name}", "--label_separator=none"],
            )
            return
