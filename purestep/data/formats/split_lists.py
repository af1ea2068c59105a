"""Takes the splits from lists of images beside an annotation file, such as trainImages.txt."""

import re
from collections import defaultdict
from pathlib import Path

from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, Fault, composed, stem
from purestep.data.tables.columns import plain_name
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import SPLIT_WORDS, SPLITS
from purestep.utils import archives
from purestep.utils.errors import require, some
from purestep.utils.files import numbered_lines

_UNASKED = 0.01
IMAGE_LIST = re.compile(r".*images(_list)?\.txt", re.IGNORECASE)
_NAMED_LIST = re.compile(rf"(.*?)({'|'.join(SPLIT_WORDS)})([_ -]?(list|ids?|set|split))?\.txt")


def with_listed_splits(annotations: Annotations, path: Path, plan: Plan) -> Annotations:
    """Images that the lists lack are left out. A listed val or test image without annotations is broken."""
    entries, splits, trial = annotations.entries, dict[str, str](), plan.trial()
    lists = {} if any(entry.split for entry in entries) else _lists_beside(path, plan)
    for file, split in lists.items():
        for number, line in numbered_lines(trial.text(file)):
            name = composed(line.strip().replace("\\", "/").removeprefix("./"))
            if name.startswith("#") or (number == 1 and plain_name(name) in IMAGE_COLUMNS["file"]):
                continue  # a comment, or a header
            known = splits.setdefault(stem(name), split)
            require(known == split, f"{file}, line {number}: {name} is also in the {known} list.")
    by_base = {name.rpartition("/")[2]: split for name, split in splits.items()}
    by_base = by_base if len(by_base) == len(splits) else {}

    def split_of(file: str) -> str | None:
        return splits.get(stem(file)) or by_base.get(stem(file).rpartition("/")[2])

    found = [split_of(entry.file) for entry in entries if splits]
    if any(found):
        for entry, own in zip(entries, found, strict=True):
            entry.split = own
        annotations.unlisted = [entry for entry in entries if not entry.split]
        annotations.entries = [entry for entry in entries if entry.split]
        plan.files |= trial.files
        annotations.broken = [
            fault._replace(split=fault.split or split_of(fault.file or "")) for fault in annotations.broken
        ]
        annotations.broken += _find_unannotated(splits, annotations, path, plan)
        plan.splits_from.append(", ".join(map(plan.name, lists)))
    return annotations


def _find_unannotated(
    splits: dict[str, str], annotations: Annotations, path: Path, plan: Plan
) -> list[Fault]:
    """Returns the listed images that would be lacking from a score. `splits` has each listed name's."""
    files = [entry.file for entry in annotations.entries] + [fault.file or "" for fault in annotations.broken]
    bases = {stem(file).rpartition("/")[2] for file in files}
    annotated_splits, faults = {entry.split for entry in annotations.entries}, []
    for split in SPLITS:
        lacking = [name for name in splits if splits[name] == split and name.rpartition("/")[2] not in bases]
        # An example is then a question, and a few images may well have none, as in DAQUAR.
        is_unasked = plan.kind in ("questions", "conversations") and (
            len(lacking) <= _UNASKED * list(splits.values()).count(split)
        )
        if split != "train" and split in annotated_splits and not is_unasked:
            faults += [
                Fault(f"{path} lacks {name}, which the {split} list names.", split) for name in lacking
            ]
        elif lacking:
            plan.note(
                f"{len(lacking):,} image(s) of the {split} list have no annotation: {some(lacking, 3)}."
            )
    return faults


def _lists_beside(path: Path, plan: Plan) -> dict[Path, str]:
    stated = plan.stated
    files = [path.parent / name for name in archives.listing(path.parent)[1] if name.endswith(".txt")]
    is_whole = not stated.split_in_name(path.name)  # Or train.txt may be the annotations of another split.
    found = {
        file: split
        for file in files
        if (IMAGE_LIST.fullmatch(file.name) or (is_whole and stated.split_for_name(file.stem)))
        and (split := stated.split_in_name(file.name))
    }
    if found or not is_whole:
        return found
    # Lists that are named after the data set come as a family, such as petstrain.txt and petsval.txt.
    families: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        if match := _NAMED_LIST.fullmatch(file.name.lower()):
            families[match[1]][file] = SPLIT_WORDS[match[2]]
    return {file: split for own in families.values() if len(own) > 1 for file, split in own.items()}
