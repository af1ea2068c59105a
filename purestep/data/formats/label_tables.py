"""Reads the ways in which a table gives labels: by name, as 0 or 1 for each class, or several in a cell."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, Fault, as_list, group_rows, text_of
from purestep.data.tables.columns import OTHER, MultiColumnValues
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, join_some

LABEL_COLUMNS = {**IMAGE_COLUMNS, "label": ("label", "labels", "class", "classes", "category", "class_name")}
# If at most this share of the images has several labels, those could be mistakes.
_FEW = 0.2
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-\d+)?")
# An *indicator* is a cell that says whether an image has one class.
_INDICATORS = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "", "none"), False),
}
# The usual separators, by their names in `--label_separator`.
_SEPARATORS = {"|": "|", ";": ";", "comma": ",", "space": " "}


def read_plain_label_table(table: Table) -> Annotations:
    """Reads a `table` that has a column of labels, or a column of 0 and 1 for each class."""
    plan = table.plan
    settings = plan.settings
    if settings.columns_of("label") is None and not table.has_fields({"label": LABEL_COLUMNS["label"]}):
        indicator_columns = _find_indicator_columns(table)
        if indicator_columns:  # This table is read as if the user had stated them.
            plan.settings = replace(
                settings, columns={**(settings.columns or {}), "label": indicator_columns}
            )
    rows = list(table.rows(LABEL_COLUMNS, ("file", "label")))
    plan.settings = settings
    cells = [row["label"] for _, row in rows if isinstance(row, dict)]
    classes = _find_indicated_classes(cells, plan)

    def labels_of(row: dict[str, Any]) -> list[Any]:
        if classes:
            values_by_class = _list_values_by_class(row["label"])
            return [[name, True] for name, value in values_by_class.items() if _read_indicator(value)]
        values = [] if row["label"] in (None, "") else as_list(row["label"])
        return [[text_of(value, "label", numbers=True), True] for value in values]

    annotations = group_rows(table.format, rows, labels_of, plan)
    annotations.classes = classes
    if classes or any(isinstance(cell, list) for cell in cells):
        plan.has_label_lists = True
    return annotations


def separate_labels(annotations: Annotations, plan: Plan) -> None:
    """Cuts the `annotations`' labels at the `plan`'s separator. Without one, joined labels are a doubt."""
    name = plan.settings.label_separator
    if name is None:
        _doubt_joined_labels({label for entry in annotations.entries for label, _ in entry.items}, plan)
    elif name != "none":
        separator = _SEPARATORS.get(name, name)
        for entry in annotations.entries:
            parts = (part.strip() for label, _ in entry.items for part in label.split(separator))
            entry.items = [[part, True] for part in parts if part]


def _doubt_joined_labels(labels: set[str], plan: Plan) -> None:
    for name, separator in _SEPARATORS.items():
        parts_by_label = {}
        for label in sorted(labels):
            if separator in label:
                parts_by_label[label] = [part.strip() for part in label.split(separator)]
        if not parts_by_label:
            continue
        single_labels = labels - parts_by_label.keys()
        classes_if_cut = single_labels.union(*parts_by_label.values())
        # "red circle" and "blue square" recombine their words too, but always the same number of them.
        do_counts_vary = single_labels or len(set(map(len, parts_by_label.values()))) > 1
        made_of_labels = [label for label, parts in parts_by_label.items() if labels.issuperset(parts)]
        if made_of_labels or (do_counts_vary and len(classes_if_cut) < len(labels)):
            example = made_of_labels[0] if made_of_labels else next(iter(parts_by_label))
            plan.add_doubt(
                f"{example!r} in {plan.path} could be several labels, or one class.",
                [f"--label_separator={name}", "--label_separator=none"],
            )
            return


def settle_repeated_images(annotations: Annotations, plan: Plan) -> None:
    """Decides what it means that a table lists an image with several labels.

    One such image would make the whole task multi-label, with another loss and score.

    Args:
        annotations: the labels. With `--labels_per_image=one`, such images move to the broken rows.
        plan: gets a doubt if there are only a few such images, and nothing is stated.
    """
    settings = plan.settings
    has_lists = plan.has_label_lists or settings.label_separator not in (None, "none")
    if has_lists and settings.labels_per_image != "one":
        return
    repeated = [entry for entry in annotations.entries if len(dict(entry.items)) > 1]
    problems = [f"{entry.file} has the labels {join_some(list(dict(entry.items)))}" for entry in repeated]
    if settings.labels_per_image == "one":
        annotations.entries = [entry for entry in annotations.entries if len(dict(entry.items)) < 2]
        for entry, problem in zip(repeated, problems, strict=True):
            annotations.broken.append(Fault(f"{plan.path}: {problem}.", entry.split, entry.file))
    elif 0 < len(repeated) <= max(1, _FEW * len(annotations.entries)) and not settings.labels_per_image:
        plan.add_doubt(
            f"{len(repeated):,} of the {len(annotations.entries):,} images in {plan.path} have several "
            f"labels: {problems[0]}. That could be a mistake, or a multi-label task.",
            ["--labels_per_image=one", "--labels_per_image=several"],
        )


def drop_hidden_labels(annotations: Annotations, plan: Plan) -> None:
    """Drops the `annotations`' test labels if all are -1, which marks them as withheld. Tells the `plan`."""
    hidden = [entry for entry in annotations.entries if entry.items == [["-1", True]]]
    if hidden and hidden == [entry for entry in annotations.entries if entry.split == "test"]:
        plan.add_note("Every test label is -1, and no other is, so the test split counts as unlabelled.")
        for entry in hidden:
            entry.items = []


def settle_label_case(annotations: Annotations, plan: Plan) -> None:
    """Decides whether classes that differ only in case are one.

    Args:
        annotations: the labels. With `--label_case=ignore`, such classes get their commonest spelling.
        plan: gets a doubt if nothing is stated.
    """
    counts = Counter(name for entry in annotations.entries for name, _ in entry.items)
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[name.casefold()].append(name)
    alike = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if not alike or annotations.classes:
        return
    if plan.settings.label_case is None:
        plan.add_doubt(
            f"Some classes of {plan.path} differ only in case, and could be one or two: {join_some(alike)}.",
            ["--label_case=ignore", "--label_case=keep"],
        )
    elif plan.settings.label_case == "ignore":
        for entry in annotations.entries:
            entry.items = [[spellings[name.casefold()][0], is_scored] for name, is_scored in entry.items]


def _read_indicator(value: Any) -> bool | None:
    """Returns whether the value marks its class as present, or None if it is no indicator."""
    return _INDICATORS.get(str(value).lower())


def _list_values_by_class(cell: Any) -> dict[str, Any]:
    """Returns the values by their columns' names, or by their indices in a list. A single value has none."""
    if isinstance(cell, MultiColumnValues):
        return cell.by_column
    return {str(index): value for index, value in enumerate(cell)} if isinstance(cell, list) else {}


def _find_indicator_columns(table: Table) -> list[str]:
    """Returns the columns that hold only 0 and 1, if there are several."""
    try:
        rows = table.make_trial().rows(IMAGE_COLUMNS | {OTHER: ()}, ["file"])
        other_cells = [row.get(OTHER, {}) for _, row in rows if isinstance(row, dict)]
    except UserError:
        return []
    if not other_cells:
        return []
    values_by_column = {}
    for name in other_cells[0]:
        values_by_column[name] = {_read_indicator(cells.get(name)) for cells in other_cells}
    names = [name for name, values in values_by_column.items() if None not in values]
    if len(names) < 2 or not any(True in values_by_column[name] for name in names):
        return []
    if rivals := [name for name in values_by_column if name not in (*names, "id", "Unnamed: 0")]:
        flags = ["--columns=" + ",".join(f"label={name}" for name in names)]
        flags += [f"--columns=label={name}" for name in rivals[:3]]
        table.plan.add_doubt(
            f"The labels of {table.path} could be its columns of 0 and 1, or another column.", flags
        )
    return names


def _find_indicated_classes(cells: list[Any], plan: Plan) -> list[str]:
    """Returns the classes if every row has an indicator for each: in columns, or in a list of one length."""
    rows = [_list_values_by_class(cell) for cell in cells]
    if not rows or len(rows[0]) < 2 or any(row.keys() != rows[0].keys() for row in rows):
        return []
    values = [str(value) for row in rows for value in row.values() if value not in (None, "")]
    if odd_values := [value for value in values if _read_indicator(value) is None]:
        are_numbers = all(map(_NUMBER.fullmatch, odd_values))
        are_scores = are_numbers and any(value == "-1" or value.startswith("0.") for value in odd_values)
        if are_scores or 4 * len(odd_values) <= len(values):
            plan.doubts.append(
                f"{plan.path} seems to have a 0 or a 1 for each class, but it also has {odd_values[0]!r}. "
                "Correct such cells, or name the one column that holds the class with --columns=label=NAME."
            )
        return []
    classes = list(rows[0])
    plan.add_note(f"A 1 marks the image's class among {join_some(classes)}.")
    return classes
