"""Says what a data set holds, and what is wrong with it."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from purestep.data import faults, kinds
from purestep.data.corpus import read_corpus
from purestep.data.dataset import Data
from purestep.data.formats.entries import SPLITS, Entry, list_images, repeated_names
from purestep.data.hold_out import contents_in, find_copies
from purestep.data.image_lookup import locate
from purestep.data.images.checking import require_known_depth
from purestep.data.images.regions import Precomputed, tsv_files, tsv_rows
from purestep.data.kind_detection import KINDS, recognised
from purestep.data.passages import find_copied_questions, holds_passages, placed_questions, with_held_out
from purestep.data.tables.plan import Plan
from purestep.data.text.gaps import generated_files, read_generated
from purestep.data.text.tokenizer import Tokenizer, plain_words, train_tokenizer
from purestep.utils import archives
from purestep.utils.errors import UserError, require
from purestep.utils.files import cache_dir

_PASSAGE_WORDS = 200
_SHOWN_ROWS = 3


@dataclass(frozen=True)
class Problem:
    kind: str
    count: int
    examples: list[str]  # all of them


@dataclass(frozen=True)
class Inspected:
    """`images` and `items` count what is annotated. `splits` counts the images that a run would use.

    `plan` is the summary of the reading's plan, and `rows` are the first images with their items.
    Questions on passages have no images, so their `splits` count questions, and their `rows` name a context.
    """

    format: str
    kind: str
    images: int
    items: int
    splits: dict[str, int]
    splits_are_given: bool = True
    lengths: dict[str, float] = field(default_factory=dict)
    classes: int | None = None
    problems: list[Problem] = field(default_factory=list)
    plan: dict[str, Any] | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)


def inspect(
    path: Path,
    kind_name: str | None,
    data: Data,
    features: Precomputed | None,
    max_length: int | None,
    vocabulary_size: int,
) -> Inspected:
    require(archives.exists(path), f"{path} doesn't exist.")
    if path.is_file() and tsv_files(path):
        return Inspected("bottom-up tsv", "regions", len(tsv_rows(path, cache_dir())), 0, {})
    is_untold = not (kind_name or features or data.image_dir)
    if kind_name == "spans" or (is_untold and holds_passages(path, data.stated())):
        return _inspect_passages(path, data)
    if files := generated_files(path):
        sizes = {name: sum(len(read_generated(file)) for file in own) for name, own in files.items()}
        return Inspected("generated epochs", "passages", 0, sum(sizes.values()), sizes)
    if kind_name == "text":
        sizes = {name: len(texts) for name, texts in read_corpus(path, _PASSAGE_WORDS, data).items()}
        return Inspected("text", "passages", 0, sum(sizes.values()), sizes, splits_are_given=False)

    if kind_name:
        kind = KINDS.get(kind_name, kinds.CONVERSATIONS)
        source = kind.read(path, data.stated())
    else:
        kind, source = recognised(path, data.stated())
    root = data.root(source, features)
    blank, _ = faults.drop_blank_items(source, kind)
    entries = sorted(source.entries, key=lambda entry: entry.file)
    unlabelled = faults.find_unlabelled(source, kind)
    if all(map(faults.lacks_answer, (item for x in entries if x.split == "test" for item in x.items))):
        unlabelled = [entry for entry in unlabelled if entry.split != "test"]  # It is for predictions.
    by_name = list({image.file: image for image in list_images([*entries, *source.unlisted])}.values())
    located = locate(by_name, root, features, cache_dir(), source.plan)
    try:
        require_known_depth(located.checks, data.image_bits, path)
    except UserError as error:
        source.plan.doubts.append(str(error))
    usable = [entry for entry in entries if located.has_images_of(entry)]
    are_given = any(entry.split for entry in entries)
    source.entries = usable or entries
    data.complete_splits(source, kind, located if usable else None)

    contents = contents_in(usable, located)
    same_content = _alike(
        usable, lambda entry: tuple(contents(entry)) if entry.image_entries() else contents(entry)[0]
    )
    copies = find_copies(usable, ["train"], contents)
    same_id = _alike(entries, lambda entry: str(entry.id))
    same_name = _alike(entries, lambda entry: entry.file) if repeated_names(entries) else []
    if data.split_by == "row":
        same_id, same_name = [group for group in same_id if len({entry.file for entry in group}) > 1], []
    found = {
        "broken rows": [fault.message for fault in source.broken],
        f"blank {kind.name}": blank,
        "missing images": located.missing,
        "unreadable images": list(located.unreadable.values()),
        "images in no split's list": [entry.file for entry in source.unlisted if located.has(entry.file)],
        f"repeated {kind.name}": [] if kind is kinds.LABELS else _repeats(entries),
        "examples without a label": [entry.file for entry in unlabelled],
        "duplicate images": _named([group for group in same_content if not _spans_splits(group)]),
        "ids shared between splits": _named(list(filter(_spans_splits, same_id + same_name))),
        "questions shared between splits": [x.items[0]["question"] for x in copies if not x.image_entries()],
        "images shared between splits": _named(
            [x for x in same_content if _spans_splits(x) and x[0].image_entries()]
        ),
    }
    items = [item for entry in entries for item in entry.items]
    sizes = Counter(entry.split or "" for entry in usable or entries)
    return Inspected(
        source.format,
        kind.name,
        len({image.file for image in list_images(entries)}),
        len(items),
        {name: sizes[name] for name in SPLITS if sizes[name]},
        are_given,
        _lengths(items, max_length, vocabulary_size) if kind is kinds.CAPTIONS and items else {},
        len(source.classes or {name for name, _ in items}) if kind is kinds.LABELS else None,
        [Problem(what, len(examples), examples) for what, examples in found.items() if examples],
        source.plan.summary(),
        [_row(entry, kind) for entry in entries[:_SHOWN_ROWS]],
    )


def _inspect_passages(path: Path, data: Data) -> Inspected:
    plan = Plan(data.stated(), "questions", path)
    read, broken = placed_questions(plan)
    placed_in_files = read and with_held_out(read, plan, data)
    placed = [(split, question) for (split, _), question in placed_in_files]
    sizes, scored = Counter(split for split, _ in placed), [each for split, each in placed if split != "test"]
    found = {
        "broken rows": [fault.message for fault in broken],
        "questions shared between splits": [
            question.question for _, question in find_copied_questions(placed_in_files)
        ],
        "examples without a label": [each.question for each in scored if each.answers is None],
        "unanswerable questions": [each.question for each in scored if each.answers == []],
    }
    rows = [
        {"context": x.context, "split": split, "items": [{"question": x.question, "answers": x.answers}]}
        for split, x in placed[:_SHOWN_ROWS]
    ]
    return Inspected(
        plan.format,
        "questions",
        0,
        len(placed),
        {name: sizes[name] for name in SPLITS if sizes[name]},
        any(split for (split, _), _ in read),
        problems=[Problem(what, len(examples), examples) for what, examples in found.items() if examples],
        plan=plan.summary(),
        rows=rows,
    )


def _row(entry: Entry, kind: kinds.Kind) -> dict[str, Any]:
    items = [name for name, _ in entry.items] if kind is kinds.LABELS else list(map(_content, entry.items))
    return {"image": entry.file, "split": entry.split, "items": items}


def _content(item: Any) -> Any:
    """Returns the item without what only says how it was stored."""
    return (
        {key: x for key, x in item.items() if key not in ("row", "is_chat")}
        if isinstance(item, dict)
        else item
    )


def _alike(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _spans_splits(group: list[Entry]) -> bool:
    return len({entry.split for entry in group}) > 1


def _named(groups: list[list[Entry]]) -> list[str]:
    return list(dict.fromkeys(" = ".join(f"{e.file} ({e.split})" for e in group) for group in groups))


def _repeats(entries: Sequence[Entry]) -> list[str]:
    times = (
        (entry.file, Counter(json.dumps(_content(x), ensure_ascii=False) for x in entry.items))
        for entry in entries
    )
    return [f"{name}: {item}" for name, own in times for item, count in own.items() if count > 1]


def _lengths(captions: list[Any], max_length: int | None, vocabulary_size: int) -> dict[str, float]:
    """In words, and the fraction that a captioner would cut if it were given that `max_length`."""
    texts = list(map(plain_words, captions))
    words = np.array([len(text.split()) for text in texts])
    spread = {"shortest": words.min(), "median": np.median(words), "longest": words.max()}
    lengths = {name: float(value) for name, value in spread.items()}
    if max_length is None:
        return lengths
    tokenizer = Tokenizer(train_tokenizer(texts, vocabulary_size)) if words.any() else None
    cut = sum(len(tokenizer.encode(text)) > max_length for text in texts) if tokenizer else 0
    return lengths | {"max_length": max_length, "cut_share": cut / len(texts)}
