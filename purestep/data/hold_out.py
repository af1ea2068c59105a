"""Keeps val and test apart from what is trained on, by what the examples hold and not by their names."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from purestep.data.formats.conversation_entries import digest_in_name
from purestep.data.formats.entries import Annotations, Entry
from purestep.data.formats.turns import text_of_turn
from purestep.data.image_lookup import Located
from purestep.utils.errors import require, some

_MOST_ANSWERS = 20  # to one prompt

# Gives what an entry may share with another: its pictures or, without any, its text.
Contents = Callable[[Entry], Sequence[Hashable]]


def contents_in(entries: Sequence[Entry], located: Located) -> Contents:
    """Returns the `Contents` of these entries. A text is known by its prompts, however it is answered."""
    texts = [entry for entry in entries if entry.pictures == []]
    prompts = {id(entry): _digest_prompts(entry) for entry in texts}
    times = Counter(prompt for digests in prompts.values() for prompt in digests)
    # One such as "Hello" or "Write a poem" doesn't tell which example it is.
    most = min(_MOST_ANSWERS, len(texts) // 2)

    def contents(entry: Entry) -> Sequence[Hashable]:
        if entry.pictures != []:
            return [located.picture_of(image.file) for image in entry.image_entries()]
        whole = digest_in_name(entry.file)
        return [whole, *(prompt for prompt in prompts[id(entry)] if times[prompt] <= max(2, most))]

    return contents


def _digest_prompts(entry: Entry) -> set[bytes]:
    """Returns a digest of the conversation up to each of the user's turns."""
    digest, prompts = hashlib.sha256(), set()
    for turn in entry.items[0]["turns"]:
        digest.update(ascii((turn["role"], text_of_turn(turn).strip())).encode())
        if turn["role"] == "user":
            prompts.add(digest.digest()[:12])
    return prompts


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


def leave_out_copies(source: Annotations, located: Located) -> None:
    """Keeps copies of val's and test's examples out of training, so that those splits stay whole."""
    contents = contents_in(source.entries, located)
    held_out = [entry for entry in source.entries if entry.split != "train"]
    if shared := [entry.file for entry in find_copies(held_out, ["val"], contents)]:
        source.plan.warnings.append(
            f"{source.plan.path}: test has the pictures or texts of {len(shared):,} val example(s), "
            f"which help to pick the checkpoint: {some(shared)}."
        )
    copies = find_copies(source.entries, ["train"], contents)
    if not copies:
        return
    problem = (
        f"{source.plan.path}: {len(copies):,} training example(s) have a picture or a text of val or "
        f"test: {some([entry.file for entry in copies])}."
    )
    remedy = "If the splits share them on purpose, give --split_by=row."
    require(
        len(copies) < sum(x.split == "train" for x in source.entries),
        f"{problem} No other is left. {remedy}",
    )
    source.plan.warnings.append(f"{problem} They are left out of training. {remedy}")
    dropped = set(map(id, copies))
    source.entries = [entry for entry in source.entries if id(entry) not in dropped]
