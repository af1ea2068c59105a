"""Takes the splits from lists of images beside an annotation file, such as trainImages.txt."""

import re
from collections import defaultdict
from pathlib import Path

from purestep.base import archives
from purestep.base.errors import require
from purestep.base.files import numbered_lines
from purestep.data.annotations.entries import Annotations, composed, stem
from purestep.data.reading.plan import Plan
from purestep.data.reading.stated import SPLIT_WORDS

IMAGE_LIST = re.compile(r".*images(_list)?\.txt", re.IGNORECASE)
_NAMED_LIST = re.compile(rf"(.*?)({'|'.join(SPLIT_WORDS)})([_ -]?(list|ids?|set|split))?\.txt")


def with_listed_splits(annotations: Annotations, path: Path, plan: Plan) -> Annotations:
    """Images that the lists lack are left out."""
    entries, splits, trial = annotations.entries, dict[str, str](), plan.trial()
    lists = {} if any(entry.split for entry in entries) else _lists_beside(path, plan)
    for file, split in lists.items():
        for number, line in numbered_lines(trial.text(file)):
            name = composed(line.strip().replace("\\", "/").removeprefix("./"))
            known = splits.setdefault(stem(name), split)
            require(known == split, f"{file}, line {number}: {name} is also in the {known} list.")
    by_base = {name.rpartition("/")[2]: split for name, split in splits.items()}
    by_base = by_base if len(by_base) == len(splits) else {}
    found = [
        splits.get(stem(e.file)) or by_base.get(stem(e.file).rpartition("/")[2]) for e in entries if splits
    ]
    if any(found):
        for entry, own in zip(entries, found, strict=True):
            entry.split = own
        annotations.unlisted = [entry for entry in entries if not entry.split]
        annotations.entries = [entry for entry in entries if entry.split]
        plan.files |= trial.files
        plan.warnings += trial.warnings
        plan.splits_from.append(", ".join(map(plan.name, lists)))
    return annotations


def _lists_beside(path: Path, plan: Plan) -> dict[Path, str]:
    stated = plan.stated
    files = [path.parent / name for name in archives.listing(path.parent)[1] if name.endswith(".txt")]
    is_whole = not stated.split_in_name(path.name)  # Or train.txt may be the annotations of another split.
    found = {
        file: split
        for file in files
        if (IMAGE_LIST.fullmatch(file.name) or (is_whole and stated.split_called(file.stem)))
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
