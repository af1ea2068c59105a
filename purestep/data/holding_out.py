"""Keeps val and test apart from what is trained on, by what the examples hold and not by their names."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from purestep.data.annotations.entries import Entry
from purestep.data.annotations.locating import Located

# Gives what an entry may share with another: its pictures or, without any, its text.
Contents = Callable[[Entry], Sequence[Hashable]]


def contents_in(located: Located) -> Contents:
    def contents(entry: Entry) -> Sequence[Hashable]:
        if entry.pictures == []:
            return [entry.file.removesuffix(f"-{entry.split}")]  # Its name is a digest of its text.
        return [located.picture_of(image.file) for image in entry.image_entries()]

    return contents


def hold_out(
    pool: Sequence[Entry], sizes: dict[str, int], contents: Contents, unfit: Collection[int] = ()
) -> None:
    """Gives each entry of the `pool` a split: the first ones those in `sizes`, and the others train.

    Entries that share a picture stay together, so a split may be a little larger than its size. An entry
    whose `id` is among the `unfit` is only held out along with another.
    """
    groups = _group_entries(pool, contents)
    for entry in pool:
        entry.split = "train"
    for split, size in sizes.items():
        free = [i for i, entry in enumerate(pool) if entry.split == "train" and id(entry) not in unfit]
        chosen: set[int] = set()
        for index in free:
            members = groups.get(index, [index])
            # A picture that very many examples share, such as a placeholder, would make up the whole split.
            if len(members) <= size and not any(id(pool[member]) in unfit for member in members):
                chosen.update(members)
            if len(chosen) >= size:
                break
        if free and not chosen:
            smallest = min((groups.get(index, [index]) for index in free), key=len)
            chosen.update(smallest)
        for index in chosen:
            pool[index].split = split


def _group_entries(entries: Sequence[Entry], contents: Contents) -> dict[int, list[int]]:
    """Returns, for each entry that shares something with another, the indices of all that are so linked."""
    times = Counter(content for entry in entries for content in contents(entry))
    shared = {content for content, count in times.items() if count > 1}
    del times
    groups: dict[int, list[int]] = {}
    first_with: dict[Hashable, int] = {}
    for index, entry in enumerate(entries if shared else ()):
        for content in shared.intersection(contents(entry)):
            other = first_with.setdefault(content, index)
            smaller, larger = sorted((groups.setdefault(x, [x]) for x in (index, other)), key=len)
            if smaller is not larger:
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))
    return groups


def find_copies(entries: Sequence[Entry], trained: Collection[str], contents: Contents) -> list[Entry]:
    """Returns the entries of the `trained` splits that share something with one of another split."""
    held_out = {content for entry in entries if entry.split not in trained for content in contents(entry)}
    return [entry for entry in entries if entry.split in trained and not held_out.isdisjoint(contents(entry))]
