"""Decides what happens to examples that can't be used. None of val or test is left out unasked."""

from collections.abc import Collection, Sequence
from typing import Any

from purestep.data.formats.entries import Annotations, Entry, Fault, list_images
from purestep.data.formats.label_formats import MULTI_LABEL_FORMATS
from purestep.data.formats.turns import is_trained
from purestep.data.image_lookup import LocatedImages
from purestep.data.kinds import Kind
from purestep.data.tables.reading_settings import SPLITS
from purestep.utils.errors import UserError, join_some, list_some, require

HELD_OUT = ("val", "test")


def leave_out_faulty_rows(
    annotations: Annotations, kind: Kind, skipped_splits: Collection[str], named_splits: Collection[object]
) -> None:
    """Drops the rows that are broken, blank or unlabelled, with a warning, or else refuses them.

    Args:
        annotations: they are changed in place, and their plan gets the warnings.
        kind: says what an example needs.
        skipped_splits: the splits from which the user allows examples to be left out.
        named_splits: the splits that the data names.
    """
    path = annotations.plan.path
    warnings = annotations.plan.warnings
    what = f"row(s) of {path} can't be read"
    warnings += skip_or_refuse(_list_broken_rows(annotations), what, skipped_splits, named_splits)
    if unlisted := [entry.file for entry in annotations.unlisted]:
        warnings.append(
            f"{path}: {len(unlisted)} image(s) in no split's list are left out: {join_some(unlisted)}."
        )

    blank_names, lost = drop_blank_items(annotations, kind)
    what = f"image(s) of {path} have no {kind.name}, unlike the others"
    _refuse_held_out(lost, what, skipped_splits, named_splits)
    if blank_names:
        warnings.append(f"{path}: blank {kind.name} are left out, for {join_some(blank_names)}.")

    unlabelled = _drop_unlabelled(annotations, find_unlabelled(annotations, kind))
    what = f"example(s) of {path} have no label or answer, unlike the others"
    warnings += skip_or_refuse(unlabelled, what, skipped_splits, named_splits)


def leave_out_lost_images(
    annotations: Annotations,
    images: LocatedImages,
    are_features: bool,
    max_missing: float,
    skipped_splits: Collection[str],
    named_splits: Collection[object],
) -> None:
    """Drops the entries whose images are missing or can't be read, with a warning, or else refuses them.

    Args:
        annotations: they are changed in place, and their plan gets the warnings.
        images: what was found of their images.
        are_features: whether precomputed features stand in for the images, for the messages.
        max_missing: the fraction of the training images that may be missing.
        skipped_splits: the splits from which the user allows examples to be left out.
        named_splits: the splits that the data names.
    """
    if not (images.missing or images.unreadable):
        return
    plan = annotations.plan
    missing, unreadable = _find_lost_images(annotations.entries, images)
    if missing:
        place = f"in {plan.path} have no {'features in' if are_features else 'file below'} {images.root}"
        names = list(dict.fromkeys(fault.message for fault in missing))
        image_count = len(list_images(annotations.entries))
        problem = f"{len(names):,} of the {image_count:,} images {place}: {join_some(names)}."
        remedy = f"Bind {'Precomputed.path' if are_features else 'Data.image_dir'} to their folder"
        require(images.names, f"{problem} {remedy}, or give their paths' pattern with --image_path.")
        training_images = list_images([entry for entry in annotations.entries if entry.split not in HELD_OUT])
        missing_in_training = [fault for fault in missing if fault.split not in HELD_OUT]
        require(
            len(missing_in_training) <= max_missing * len(training_images),
            f"{problem} {remedy}, or raise Data.max_missing.",
        )
        _refuse_held_out(missing, f"image(s) {place}", skipped_splits, named_splits)
        plan.warnings.append(f"{problem} They are left out.")
    plan.warnings += skip_or_refuse(unreadable, "image(s) can't be read", skipped_splits, named_splits)
    annotations.entries = [entry for entry in annotations.entries if images.has_images_of(entry)]


def skip_or_refuse(
    faults: Sequence[Fault], what: str, skipped_splits: Collection[str], named_splits: Collection[object]
) -> list[str]:
    """Raises a `UserError` for faults that the user hasn't allowed to be left out.

    Args:
        faults: the examples that can't be used.
        what: says what they are, such as "image(s) can't be read".
        skipped_splits: the splits from which the user allows examples to be left out.
        named_splits: the splits that the data names. A fault without a split may be in any of them.

    Returns:
        A warning that the examples are left out, or none if there are no faults.
    """
    if not faults:
        return []
    _refuse_held_out(faults, what, skipped_splits, named_splits)
    problem = f"{len(faults):,} {what}:{list_some([fault.message for fault in faults])}\n"
    remedy = ["train", *skipped_splits] if skipped_splits else True
    require(
        "train" in skipped_splits or all(fault.split in HELD_OUT for fault in faults),
        f"{problem}Fix them, or leave them out with Data.skip_broken={remedy}.",
    )
    return [f"{problem}They are left out."]


def _refuse_held_out(
    faults: Sequence[Fault], what: str, skipped_splits: Collection[str], named_splits: Collection[object]
) -> None:
    """Refuses only the faults that would take an example from a score. See `skip_or_refuse`."""
    protected = [split for split in HELD_OUT if split not in skipped_splits]
    at_risk = [split for split in protected if split in named_splits]
    refused = [fault for fault in faults if fault.split in protected or (at_risk and not fault.split)]
    if not refused:
        return
    affected = {fault.split for fault in refused}
    is_certain = all(affected)
    if not is_certain:
        affected.update(at_risk)
    where = " or ".join(split for split in HELD_OUT if split in affected)
    remedy = [split for split in SPLITS if split in ("train", *skipped_splits, *affected)]
    raise UserError(
        f"{len(refused):,} {what}:{list_some([fault.message for fault in refused])}\nThey "
        f"{'are' if is_certain else 'may be'} in {where}, and its score wouldn't be of the whole "
        f"split. Fix them, or leave them out with Data.skip_broken={remedy}."
    )


def _list_broken_rows(annotations: Annotations) -> list[Fault]:
    """Returns the rows that can't be read. One that doesn't tell its split has that of its image."""
    files = {fault.file for fault in annotations.broken if not fault.split}
    splits_by_file = {}
    if files and annotations.plan.settings.split_by != "row":
        splits_by_file = {entry.file: entry.split for entry in annotations.entries if entry.file in files}
    return [
        fault._replace(split=fault.split or splits_by_file.get(fault.file or ""))
        for fault in annotations.broken
    ]


def drop_blank_items(annotations: Annotations, kind: Kind) -> tuple[list[str], list[Fault]]:
    """Drops the `annotations`' blank items, and the images that are left with none if the `kind` needs some.

    Returns:
        The names of the images that had a blank item, and a fault for each that is dropped from a split
        in which others are left.
    """
    needs_items = kind.needs_items and not annotations.is_unlabelled
    blank = [
        entry for entry in annotations.entries if not all(entry.items) or (needs_items and not entry.items)
    ]
    for entry in blank:
        entry.keep_items([bool(item) for item in entry.items])
    names = [entry.file for entry in blank]
    if not (blank and needs_items):
        return names, []
    annotations.entries = [entry for entry in annotations.entries if entry.items]
    if kind.name == "labels":
        # A picture without any of the classes is no example of `InstanceClassification`, and isn't damaged.
        return names, []
    splits_left = {entry.split for entry in annotations.entries}
    dropped = [entry for entry in blank if not entry.items and entry.split in splits_left]
    return names, [Fault(entry.file, entry.split) for entry in dropped]


def _find_lost_images(entries: Sequence[Entry], images: LocatedImages) -> tuple[list[Fault], list[Fault]]:
    """Returns a fault for each image that is missing, and one for each that can't be read."""
    missing_names = set(images.missing)
    missing, unreadable = [], []
    for entry in entries:
        for image in entry.image_entries():
            if image.file in missing_names:
                missing.append(Fault(image.file, entry.split))
            elif image.file in images.unreadable:
                unreadable.append(Fault(images.unreadable[image.file], entry.split))
    return list(dict.fromkeys(missing)), list(dict.fromkeys(unreadable))


def find_unlabelled(annotations: Annotations, kind: Kind) -> list[Entry]:
    """Returns the `annotations`' entries that lack the class or an answer by which their `kind` is scored."""
    if not kind.is_scored:
        return []
    if kind.name != "labels":
        return [entry for entry in annotations.entries if any(map(lacks_answer, entry.items))]
    if _is_multi_label(annotations):  # Then an image without any class is labelled too.
        return []
    return [entry for entry in annotations.entries if not entry.items]


def _is_multi_label(annotations: Annotations) -> bool:
    if annotations.format in MULTI_LABEL_FORMATS:
        return True
    return any(len(dict(entry.items)) > 1 for entry in annotations.entries)


def lacks_answer(item: Any) -> bool:
    """Returns whether an `item` is a question without an answer, or a statement without a label."""
    if not isinstance(item, dict):
        return False
    if "answers" not in item:
        return item.get("label") is None
    return not any(item["answers"]) and not any(map(is_trained, item.get("turns", ())))


def _drop_unlabelled(annotations: Annotations, unlabelled: Sequence[Entry]) -> list[Fault]:
    """Takes the examples without a label out of a val or test split in which others have one."""
    ids_without_any = {id(entry) for entry in unlabelled if all(map(lacks_answer, entry.items))}
    labelled_splits = {entry.split for entry in annotations.entries if id(entry) not in ids_without_any}
    faults = []
    emptied_ids = set()
    for entry in unlabelled:
        if entry.split not in HELD_OUT or entry.split not in labelled_splits:
            continue
        if not entry.items:
            faults.append(Fault(entry.file, entry.split))
        for item in filter(lacks_answer, entry.items):
            question = item.get("question")
            faults.append(Fault(f"{entry.file}: {question!r:.80}" if question else entry.file, entry.split))
        entry.keep_items([not lacks_answer(item) for item in entry.items])
        if not entry.items:
            emptied_ids.add(id(entry))
    if emptied_ids:
        annotations.entries = [entry for entry in annotations.entries if id(entry) not in emptied_ids]
    return faults
