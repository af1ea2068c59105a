"""Finds examples that share a picture or a text, whatever their names, and keeps those out of training."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from purestep.data.formats.conversation_entries import digest_in_name
from purestep.data.formats.entries import Annotations, Entry
from purestep.data.formats.turns import text_of_turn
from purestep.data.image_lookup import LocatedImages
from purestep.data.tables.plan import Plan
from purestep.utils.errors import join_some, require
from purestep.utils.hashing import hash_text

_MOST_ANSWERS = 20  # to one prompt

# Gives what an entry may share with another: its pictures or, without any, its text and its prompts.
ContentLookup = Callable[[Entry], Sequence[Hashable]]


def make_content_lookup(entries: Sequence[Entry], images: LocatedImages) -> ContentLookup:
    """Returns the `ContentLookup` for these `entries`, whose pictures are among the `images`.

    A text is known by its prompts, however it is answered.
    """
    texts = [entry for entry in entries if entry.pictures == []]
    prompts_by_id = {id(entry): _digest_prompts(entry) for entry in texts}
    prompt_counts = Counter(prompt for prompts in prompts_by_id.values() for prompt in prompts)
    # A frequent prompt, such as "Hello" or "Write a poem", doesn't tell which example it is.
    most_uses = max(2, min(_MOST_ANSWERS, len(texts) // 2))

    def contents_of(entry: Entry) -> Sequence[Hashable]:
        if entry.pictures != []:
            return [images.picture_of(image.file) for image in entry.image_entries()]
        rare_prompts = [prompt for prompt in prompts_by_id[id(entry)] if prompt_counts[prompt] <= most_uses]
        return [digest_in_name(entry.file), *rare_prompts]

    return contents_of


def _digest_prompts(entry: Entry) -> set[bytes]:
    """Returns a digest of the conversation up to each of the user's turns."""
    digest = ""
    prompts = set()
    for turn in entry.items[0]["turns"]:
        digest = hash_text(ascii((digest, turn["role"], text_of_turn(turn).strip())), digits=24)
        if turn["role"] == "user":
            prompts.add(bytes.fromhex(digest))
    return prompts


def group_by_content(entries: Sequence[Entry], contents_of: ContentLookup) -> dict[int, list[int]]:
    """Returns, for each entry that shares some content with another, the indices of all that are so linked.

    Args:
        entries: the entries.
        contents_of: gives what each may share.
    """
    counts = Counter(content for entry in entries for content in contents_of(entry))
    shared_contents = {content for content, count in counts.items() if count > 1}
    del counts  # It has a key for each of perhaps a million pictures.
    if not shared_contents:
        return {}
    groups: dict[int, list[int]] = {}
    first_indices: dict[Hashable, int] = {}
    for index, entry in enumerate(entries):
        for content in shared_contents.intersection(contents_of(entry)):
            first_index = first_indices.setdefault(content, index)
            group = groups.setdefault(index, [index])
            other_group = groups.setdefault(first_index, [first_index])
            if group is not other_group:
                smaller, larger = sorted((group, other_group), key=len)
                larger += smaller
                groups.update(dict.fromkeys(smaller, larger))
    return groups


def find_copies(entries: Sequence[Entry], splits: Collection[str], contents_of: ContentLookup) -> list[Entry]:
    """Returns the entries of some splits that share content with an entry of any other split.

    Args:
        entries: the entries of all splits.
        splits: the splits in which to look for copies.
        contents_of: gives what each entry may share.
    """
    elsewhere: set[Hashable] = set()
    for entry in entries:
        if entry.split not in splits:
            elsewhere.update(contents_of(entry))
    return [
        entry for entry in entries if entry.split in splits and not elsewhere.isdisjoint(contents_of(entry))
    ]


def leave_out_copies(annotations: Annotations, images: LocatedImages) -> None:
    """Drops from the `annotations` each training entry whose text, or picture in `images`, is held out too.

    val and test so stay whole.
    """
    plan = annotations.plan
    contents_of = make_content_lookup(annotations.entries, images)
    held_out = [entry for entry in annotations.entries if entry.split != "train"]
    if names := [entry.file for entry in find_copies(held_out, ["val"], contents_of)]:
        plan.warnings.append(
            f"{plan.path}: test has the pictures or texts of {len(names):,} val example(s), "
            f"which help to pick the checkpoint: {join_some(names)}."
        )
    copies = find_copies(annotations.entries, ["train"], contents_of)
    if not copies:
        return
    problem = (
        f"{plan.path}: {len(copies):,} training example(s) have a picture or a text of val or "
        f"test: {join_some([entry.file for entry in copies])}."
    )
    training_count = len(annotations.entries) - len(held_out)
    report_copies(problem, len(copies) < training_count, plan)
    annotations.entries = _remove_entries(annotations.entries, copies)


def drop_copies_of_test(
    entries_by_split: dict[str, list[Entry]], train_on: Collection[str], images: LocatedImages
) -> None:
    """Drops test's copies from a "train" that includes val. They still count for val's own score.

    Args:
        entries_by_split: its list for "train" is replaced.
        train_on: the splits that are joined in "train".
        images: has the entries' pictures.
    """
    if "train" in entries_by_split and "test" in entries_by_split:
        entries = entries_by_split["train"] + entries_by_split["test"]
        copies = find_copies(entries, train_on, make_content_lookup(entries, images))
        entries_by_split["train"] = _remove_entries(entries_by_split["train"], copies)


def report_copies(problem: str, is_any_left: bool, plan: Plan) -> None:
    """Warns that copies are left out of training, or refuses the data if there is nothing else to train on.

    Args:
        problem: says which training examples are copies.
        is_any_left: whether train has other examples.
        plan: gets the warning.
    """
    remedy = "If the splits share them on purpose, give --split_by=row."
    require(is_any_left, f"{problem} No other is left. {remedy}")
    plan.warnings.append(f"{problem} They are left out of training. {remedy}")


def _remove_entries(entries: list[Entry], removed: list[Entry]) -> list[Entry]:
    removed_ids = set(map(id, removed))
    return [entry for entry in entries if id(entry) not in removed_ids]
