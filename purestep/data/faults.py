"""Decides what happens to examples that can't be used. None of val or test is left out unasked."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from purestep.data.formats.entries import SPLITS, Annotations, Entry, Fault, list_images
from purestep.data.formats.label_formats import MULTI_LABEL_FORMATS
from purestep.data.formats.turns import is_trained
from purestep.data.image_lookup import Located
from purestep.data.kinds import Kind
from purestep.utils.errors import UserError, listed, require, some

HELD_OUT = ("val", "test")


def leave_out_rows(
    source: Annotations, kind: Kind, skipped: Collection[str], named: Collection[object]
) -> None:
    """Drops what is broken or blank, or refuses it. `refuse_held_out` describes the arguments."""
    path, warnings = source.plan.path, source.plan.warnings
    broken = _broken_rows(source)
    warnings += skip_or_refuse(broken, f"row(s) of {path} can't be read", skipped, named)
    if unlisted := [entry.file for entry in source.unlisted]:
        warnings.append(
            f"{path}: {len(unlisted)} image(s) in no split's list are left out: {some(unlisted)}."
        )
    blank, lost = drop_blank_items(source, kind)
    refuse_held_out(lost, f"image(s) of {path} have no {kind.name}, unlike the others", skipped, named)
    if blank:
        warnings.append(f"{path}: blank {kind.name} are left out, for {some(blank)}.")
    unlabelled = _drop_unlabelled(source, find_unlabelled(source, kind))
    what = f"example(s) of {path} have no label or answer, unlike the others"
    warnings += skip_or_refuse(unlabelled, what, skipped, named)


def leave_out_images(
    source: Annotations,
    located: Located,
    are_features: bool,
    max_missing: float,
    skipped: Collection[str],
    named: Collection[object],
) -> None:
    """Drops the entries whose images are missing or can't be read, or refuses them."""
    warnings = source.plan.warnings
    missing, unreadable = _find_lost_images(source.entries, located)
    place = f"in {source.plan.path} have no {'features in' if are_features else 'file below'} {located.root}"
    if missing:
        trainable = [entry for entry in source.entries if entry.split not in HELD_OUT]
        lacking = [fault for fault in missing if fault.split not in HELD_OUT]
        names = list(dict.fromkeys(fault.message for fault in missing))
        problem = f"{len(names):,} of the {len(list_images(source.entries)):,} images {place}: {some(names)}."
        remedy = f"Bind {'Precomputed.path' if are_features else 'Data.image_dir'} to their folder"
        require(located.names, f"{problem} {remedy}, or give their paths' pattern with --image_path.")
        require(
            len(lacking) <= max_missing * len(list_images(trainable)),
            f"{problem} {remedy}, or raise Data.max_missing.",
        )
        refuse_held_out(missing, f"image(s) {place}", skipped, named)
        warnings.append(f"{problem} They are left out.")
    warnings += skip_or_refuse(unreadable, "image(s) can't be read", skipped, named)
    if missing or unreadable:
        source.entries = [entry for entry in source.entries if located.has_images_of(entry)]


def refuse_held_out(
    faults: Sequence[Fault], what: str, skipped: Collection[str], named: Collection[object]
) -> None:
    """Refuses the faults that would take an example from a score, unless its split is among the `skipped`.

    Args:
        what: says what they are, such as "image(s) are missing".
        named: the splits that the data names. A fault without a split may be in any of them.
    """
    protected = [split for split in HELD_OUT if split not in skipped]
    at_risk = [split for split in protected if split in named]
    refused = [fault for fault in faults if fault.split in protected or (at_risk and not fault.split)]
    if not refused:
        return
    splits = {fault.split for fault in refused if fault.split}
    is_certain = all(fault.split for fault in refused)
    hit = [split for split in HELD_OUT if split in splits or (split in at_risk and not is_certain)]
    allowed = [split for split in SPLITS if split in ("train", *skipped, *hit)]
    raise UserError(
        f"{len(refused):,} {what}:{listed([fault.message for fault in refused])}\nThey "
        f"{'are' if is_certain else 'may be'} in {' or '.join(hit)}, and its score wouldn't be of the whole "
        f"split. Fix them, or leave them out with Data.skip_broken={allowed}."
    )


def skip_or_refuse(
    faults: Sequence[Fault], what: str, skipped: Collection[str], named: Collection[object]
) -> list[str]:
    """Refuses the faults unless their splits are among the `skipped`. Returns a warning if there are any."""
    refuse_held_out(faults, what, skipped, named)
    problem = f"{len(faults):,} {what}:{listed([fault.message for fault in faults])}\n"
    remedy = ["train", *skipped] if skipped else True
    require(
        "train" in skipped or all(fault.split in HELD_OUT for fault in faults),
        f"{problem}Fix them, or leave them out with Data.skip_broken={remedy}.",
    )
    return [f"{problem}They are left out."] if faults else []


def _broken_rows(source: Annotations) -> list[Fault]:
    """Returns the rows that can't be read. One that doesn't tell its split has that of its image."""
    wanted = {fault.file for fault in source.broken if not fault.split}
    splits = {entry.file: entry.split for entry in source.entries if entry.file in wanted} if wanted else {}
    if source.plan.stated.split_by == "row":
        splits = {}
    return [fault._replace(split=fault.split or splits.get(fault.file or "")) for fault in source.broken]


def drop_blank_items(source: Annotations, kind: Kind) -> tuple[list[str], list[Fault]]:
    """Also drops the images that are left with none.

    Returns:
        The names of the images that had a blank item, and a fault for each that is dropped from a split
        in which others are left.
    """
    needs_items = kind.needs_items and not source.is_unlabelled
    blank = [entry for entry in source.entries if not all(entry.items) or (needs_items and not entry.items)]
    for entry in blank:
        entry.columns = list(compress(entry.columns, entry.items))
        entry.items = list(filter(None, entry.items))
    if not (blank and needs_items):
        return [entry.file for entry in blank], []
    source.entries = [entry for entry in source.entries if entry.items]
    # A picture without any of the classes is no example of `InstanceClassification`, and isn't damaged.
    left = {entry.split for entry in source.entries if kind.name != "labels"}
    lost = [Fault(entry.file, entry.split) for entry in blank if not entry.items and entry.split in left]
    return [entry.file for entry in blank], lost


def _find_lost_images(entries: Sequence[Entry], located: Located) -> tuple[list[Fault], list[Fault]]:
    """Returns a fault for each image that is missing, and one for each that can't be read."""
    missing_names, missing, unreadable = set(located.missing), [], []
    for entry in entries if missing_names or located.unreadable else ():
        for image in entry.image_entries():
            if image.file in missing_names:
                missing.append(Fault(image.file, entry.split))
            elif image.file in located.unreadable:
                unreadable.append(Fault(located.unreadable[image.file], entry.split))
    return list(dict.fromkeys(missing)), list(dict.fromkeys(unreadable))


def has_several_labels(source: Annotations) -> bool:
    """Returns whether an image may have any number of classes, so that one without any is labelled too."""
    return source.format in MULTI_LABEL_FORMATS or any(len(dict(x.items)) > 1 for x in source.entries)


def find_unlabelled(source: Annotations, kind: Kind) -> list[Entry]:
    """Returns the entries without a class, or with a question or a statement that has no answer."""
    if not kind.is_scored:
        return []
    if kind.name == "labels":
        return [] if has_several_labels(source) else [entry for entry in source.entries if not entry.items]
    return [entry for entry in source.entries if any(map(lacks_answer, entry.items))]


def lacks_answer(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if "answers" not in item:
        return item.get("label") is None
    return not any(item["answers"]) and not any(map(is_trained, item.get("turns", ())))


def _drop_unlabelled(source: Annotations, unlabelled: Sequence[Entry]) -> list[Fault]:
    """Takes the examples without a label out of a val or test split in which others have one."""
    without_any = {id(entry) for entry in unlabelled if all(map(lacks_answer, entry.items))}
    labelled = {entry.split for entry in source.entries if id(entry) not in without_any}
    faults, emptied = [], set()
    for entry in unlabelled:
        if entry.split in HELD_OUT and entry.split in labelled:
            questions = [item.get("question") for item in entry.items if lacks_answer(item)] or [None]
            faults += [Fault(f"{entry.file}: {x!r:.80}" if x else entry.file, entry.split) for x in questions]
            are_labelled = [not lacks_answer(item) for item in entry.items]
            entry.items, entry.columns = (
                list(compress(x, are_labelled)) for x in (entry.items, entry.columns)
            )
            if not entry.items:
                emptied.add(id(entry))
    if emptied:
        source.entries = [entry for entry in source.entries if id(entry) not in emptied]
    return faults
