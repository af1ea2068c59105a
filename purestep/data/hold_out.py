"""Divides examples into train, val and test, and holds out the splits that the data doesn't name.

`hold_out` makes that choice for every kind of data. `complete_splits` applies it to images, `passages.py` to
the contexts of questions, and `corpus.py` to plain text.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from purestep.data.copies import group_by_content, make_content_lookup
from purestep.data.faults import find_unlabelled
from purestep.data.formats.entries import Annotations, Entry, repeated_names
from purestep.data.image_lookup import LocatedImages
from purestep.data.kinds import Kind
from purestep.data.tables.reading_settings import SPLITS
from purestep.utils.errors import join_some, require
from purestep.utils.hashing import hash_text

log = logging.getLogger("purestep")

_MOST_HELD_OUT = 5000


def list_splits_to_hold_out(named_splits: Collection[str | None]) -> list[str]:
    """Returns "val" unless it is among the `named_splits`, and "test" too if the data names no split."""
    if "val" in named_splits:
        return []
    return ["val"] if any(named_splits) else ["val", "test"]


def hold_out(
    count: int,
    splits: Sequence[str],
    fraction: float,
    groups: Mapping[int, list[int]] | None = None,
    unfit: Collection[int] = (),
) -> dict[str, list[int]]:
    """Gives the first examples to the first split, the next ones to the next, and so on.

    Args:
        count: how many examples there are. The caller has put them in the order in which they are taken.
        splits: the splits to fill. Whatever they don't get is for training.
        fraction: each split's share of the examples. That share is at least 1, and at most 5,000.
        groups: for each example that must stay with others, the indices of its whole group. A split may so
            become a little larger than its share.
        unfit: the indices of examples that aren't held out, unless they are in the smallest group, which a
            split takes if it would otherwise stay empty.

    Returns:
        The sorted indices of each split's examples.

    Example:
        >>> hold_out(10, ["val", "test"], 0.2)
        {'val': [0, 1], 'test': [2, 3]}
        >>> hold_out(10, ["val", "test"], 0.2, groups={0: [0, 7], 7: [0, 7]}, unfit={1})
        {'val': [0, 7], 'test': [2, 3]}
    """
    groups = groups or {}
    size = min(max(1, round(fraction * count)), _MOST_HELD_OUT)
    taken: set[int] = set()
    indices_by_split = {}
    for split in splits:
        chosen: set[int] = set()
        smallest_group: list[int] = []
        for index in range(count):
            if index in taken or index in unfit:
                continue
            group = groups.get(index, [index])
            if not smallest_group or len(group) < len(smallest_group):
                smallest_group = group
            # A picture that very many examples share, such as a placeholder, would make up the whole split.
            if len(group) <= size and not any(member in unfit for member in group):
                chosen.update(group)
            if len(chosen) >= size:
                break
        if not chosen:
            chosen.update(smallest_group)
        taken |= chosen
        indices_by_split[split] = sorted(chosen)
    return indices_by_split


def rank_by_hash(name: str, seed: int) -> bytes:
    """Returns a key that sorts a `name` to a random place for this `seed`, whatever other names there are."""
    return bytes.fromhex(hash_text(f"{seed} {name}"))  # Bytes take less memory than their hex digits.


def complete_splits(
    annotations: Annotations, kind: Kind, images: LocatedImages | None, fraction: float, seed: int
) -> None:
    """Gives each entry a split. It holds out val if the data names none, and test too if it names no split.

    Args:
        annotations: their entries are changed in place.
        kind: tells which entries lack a label. Those aren't held out, since they couldn't be scored.
        images: tells which entries show the same picture. Those stay together. Without it, the names tell.
        fraction: the share of the entries for each split that is held out.
        seed: seeds the choice.

    Raises:
        UserError: if only some entries have a split.
    """
    plan = annotations.plan
    named_splits = {entry.split for entry in annotations.entries}
    unnamed = [entry.file for entry in annotations.entries if entry.split is None]
    require(
        len(named_splits) == 1 or not unnamed,
        f"{plan.path} gives most images a split, but not {join_some(unnamed)}.",
    )
    splits = list_splits_to_hold_out(named_splits)
    if not splits:
        return

    pool = _shuffle_entries([entry for entry in annotations.entries if entry.split != "test"], seed)
    unlabelled_ids = set(map(id, find_unlabelled(annotations, kind)))
    unlabelled = {index for index, entry in enumerate(pool) if id(entry) in unlabelled_ids}
    if len(unlabelled) == len(pool):  # Then nothing is scored against labels.
        unlabelled = set()
    contents_of = make_content_lookup(pool, images) if images else lambda entry: [entry.file]
    indices_by_split = hold_out(len(pool), splits, fraction, group_by_content(pool, contents_of), unlabelled)

    for entry in pool:
        entry.split = "train"
    for split, indices in indices_by_split.items():
        for index in indices:
            pool[index].split = split
    if len(pool) > len(splits) and not any(entry.split == "train" for entry in pool):
        plan.warnings.append(
            f"The {len(pool):,} examples of {plan.path} have so few different pictures or texts "
            "that none is left to train on. Name the splits in the data, and give --split_by=row."
        )


def record_splitting(annotations: Annotations, fraction: float) -> None:
    """Records in the `annotations`' plan what `complete_splits` will do with this `fraction`."""
    plan = annotations.plan
    splits = list_splits_to_hold_out({entry.split for entry in annotations.entries})
    if splits:
        names = "val" if splits == ["val"] else "each of val and test"
        plan.splits_from.append(f"{fraction:.0%} held out for {names}, with equal pictures together")
    if plan.settings.split_by == "row" and (shared_names := repeated_names(annotations.entries)):
        plan.add_note(f"{len(shared_names):,} image(s) are shared between splits.")


def limit_splits(annotations: Annotations, limits: Sequence[int | None], seed: int) -> None:
    """Keeps a random subset of each split.

    Args:
        annotations: they lose the other entries.
        limits: the most entries of train, val and test. None keeps all.
        seed: seeds the choice. With one seed, a larger subset contains each smaller one.
    """
    dropped_ids: set[int] = set()
    for split, limit in zip(SPLITS, limits, strict=True):
        if limit is None:
            continue
        members = _shuffle_entries([entry for entry in annotations.entries if entry.split == split], seed)
        if limit < len(members):
            dropped_ids.update(map(id, members[limit:]))
            log.info(f"Data.max_images keeps {limit} of the {len(members)} {split} images.")
    annotations.entries = [entry for entry in annotations.entries if id(entry) not in dropped_ids]


def gather_splits(annotations: Annotations, train_on: Sequence[str], whole: bool) -> dict[str, list[Entry]]:
    """Returns the entries of each split that isn't empty.

    Args:
        annotations: they are left without entries, so that those can be freed as they are packed.
        train_on: the splits that are joined as "train".
        whole: whether all entries make one split named "all" instead.
    """
    parts_by_split = {"all": SPLITS} if whole else {"train": train_on, "val": ["val"], "test": ["test"]}
    entries_by_split = {}
    for name, parts in parts_by_split.items():
        if entries := [entry for entry in annotations.entries if entry.split in parts]:
            entries_by_split[name] = entries
    annotations.entries = []
    return entries_by_split


def _shuffle_entries(entries: list[Entry], seed: int) -> list[Entry]:
    """Returns the entries in a random order that depends on neither their folders nor their suffixes."""
    has_one_name = len({entry.file.rpartition("/")[2] for entry in entries[:100]}) == 1
    if has_one_name:  # Only the folders tell these images apart.
        return sorted(entries, key=lambda entry: rank_by_hash(entry.file, seed))
    return sorted(entries, key=lambda entry: rank_by_hash(Path(entry.file).stem, seed))
