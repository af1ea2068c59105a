"""Says what a data set holds, and what is wrong with it. This is the work of `purestep inspect`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from purestep.data import kinds
from purestep.data.copies import find_copies, make_content_lookup
from purestep.data.corpus import read_corpus
from purestep.data.dataset import Data
from purestep.data.faults import drop_blank_items, find_unlabelled, lacks_answer
from purestep.data.formats.entries import Annotations, Entry, list_images, repeated_names
from purestep.data.formats.image_paths import image_root
from purestep.data.hold_out import complete_splits, record_splitting
from purestep.data.image_lookup import LocatedImages, locate_images, record_image_folder
from purestep.data.images.bottom_up_tsv import find_tsv_files, index_tsv
from purestep.data.images.image_checks import require_known_depth
from purestep.data.images.regions import Precomputed
from purestep.data.kind_detection import KINDS, detect_kind
from purestep.data.passages import find_copied_questions, hold_out_contexts, holds_passages, read_questions
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import SPLITS
from purestep.data.text.gaps import generated_files, read_generated
from purestep.data.text.tokenizer import Tokenizer, plain_words, train_tokenizer
from purestep.utils import archives
from purestep.utils.cache import cache_dir
from purestep.utils.errors import UserError, require

_PASSAGE_WORDS = 200
_SHOWN_ROWS = 3


@dataclass(frozen=True)
class Problem:
    """One kind of fault in a data set.

    Attributes:
        kind: such as "missing images".
        count: how many examples have it.
        examples: names or describes each of those.
    """

    kind: str
    count: int
    examples: list[str]


@dataclass(frozen=True)
class Inspection:
    """What a data set holds.

    Attributes:
        format: such as "csv" or "coco".
        kind: what its items are, such as "captions".
        images: how many images are annotated.
        items: how many items there are.
        splits: how many images of each split a run would use. Without images, it counts the items.
        splits_are_given: whether the data names splits. Otherwise they are held out.
        lengths: statistics of the captions' lengths.
        classes: how many classes there are, if the items are labels.
        problems: its faults.
        plan: the summary of how it is read.
        rows: the first images, or contexts of questions, with their splits and items.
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
) -> Inspection:
    """Reads a data set as a run would, but lists its faults and doubts instead of refusing them.

    Args:
        path: the file or folder.
        kind_name: what it holds, such as "captions", "spans" or "text". With None, the data tells.
        data: the settings for reading and splitting.
        features: precomputed features that stand in for the images.
        max_length: if given, the result says what share of the captions a captioner would cut at that length.
        vocabulary_size: the size of that captioner's tokenizer.
    """
    require(archives.exists(path), f"{path} doesn't exist.")
    settings = data.reading_settings()
    if path.is_file() and find_tsv_files(path):
        return Inspection("bottom-up tsv", "regions", len(index_tsv(path, cache_dir())), 0, {})
    may_be_passages = not (kind_name or features or data.image_dir)
    if kind_name == "spans" or (may_be_passages and holds_passages(path, settings)):
        return _inspect_passages(path, data)
    if files_by_split := generated_files(path):
        sizes = {}
        for split, files in files_by_split.items():
            sizes[split] = sum(len(read_generated(file)) for file in files)
        return Inspection("generated epochs", "passages", 0, sum(sizes.values()), sizes)
    if kind_name == "text":
        sizes = {split: len(texts) for split, texts in read_corpus(path, _PASSAGE_WORDS, data).items()}
        return Inspection("text", "passages", 0, sum(sizes.values()), sizes, splits_are_given=False)

    if kind_name:
        kind = kinds.PREFERENCES if kind_name == "preferences" else KINDS.get(kind_name, kinds.CONVERSATIONS)
        annotations = kind.read(path, settings)
    else:
        kind, annotations = detect_kind(path, settings)
    return _inspect_annotations(annotations, kind, path, data, features, max_length, vocabulary_size)


def _inspect_annotations(
    annotations: Annotations,
    kind: kinds.Kind,
    path: Path,
    data: Data,
    features: Precomputed | None,
    max_length: int | None,
    vocabulary_size: int,
) -> Inspection:
    plan = annotations.plan
    record_image_folder(annotations, features)
    record_splitting(annotations, data.held_out)
    blank_names, _ = drop_blank_items(annotations, kind)
    entries = sorted(annotations.entries, key=lambda entry: entry.file)
    unlabelled = find_unlabelled(annotations, kind)
    test_items = (item for entry in entries if entry.split == "test" for item in entry.items)
    if all(map(lacks_answer, test_items)):  # Such a split is for predictions.
        unlabelled = [entry for entry in unlabelled if entry.split != "test"]

    by_name = {image.file: image for image in list_images([*entries, *annotations.unlisted])}
    images = locate_images(list(by_name.values()), image_root(plan), features, cache_dir(), plan)
    try:
        require_known_depth(images.checks, data.image_bits, path)
    except UserError as error:
        plan.doubts.append(str(error))
    usable = [entry for entry in entries if images.has_images_of(entry)]
    splits_are_given = any(entry.split for entry in entries)
    # If no image is there, the annotations can still be split by their names.
    annotations.entries = usable if usable else entries
    complete_splits(annotations, kind, images if usable else None, data.held_out, data.split_seed)

    examples_by_problem = {
        "broken rows": [fault.message for fault in annotations.broken],
        f"blank {kind.name}": blank_names,
        "missing images": images.missing,
        "unreadable images": list(images.unreadable.values()),
        "images in no split's list": [entry.file for entry in annotations.unlisted if images.has(entry.file)],
        f"repeated {kind.name}": [] if kind is kinds.LABELS else _find_repeated_items(entries),
        "examples without a label": [entry.file for entry in unlabelled],
        **_find_duplicates(entries, usable, images, may_share=data.split_by == "row"),
    }
    items = [item for entry in entries for item in entry.items]
    lengths = {}
    if kind is kinds.CAPTIONS and items:
        lengths = _measure_captions(items, max_length, vocabulary_size)
    classes = None
    if kind is kinds.LABELS:
        classes = len(annotations.classes or {name for name, _ in items})
    return Inspection(
        format=annotations.format,
        kind=kind.title(),
        images=len({image.file for image in list_images(entries)}),
        items=len(items),
        splits=_count_by_split(entry.split for entry in annotations.entries),
        splits_are_given=splits_are_given,
        lengths=lengths,
        classes=classes,
        problems=_list_problems(examples_by_problem),
        plan=plan.summarize(),
        rows=[_describe_entry(entry, kind) for entry in entries[:_SHOWN_ROWS]],
    )


def _inspect_passages(path: Path, data: Data) -> Inspection:
    plan = Plan(data.reading_settings(), "questions", path)
    questions, broken = read_questions(plan)
    splits_are_given = any(placed.split for placed in questions)
    if questions:
        questions = hold_out_contexts(questions, plan, data)
    scored = [placed.question for placed in questions if placed.split != "test"]
    examples_by_problem = {
        "broken rows": [fault.message for fault in broken],
        "questions shared between splits": [
            placed.question.question for placed in find_copied_questions(questions)
        ],
        "examples without a label": [question.question for question in scored if question.answers is None],
        "unanswerable questions": [question.question for question in scored if question.answers == []],
    }
    rows = []
    for split, _, question in questions[:_SHOWN_ROWS]:
        item = {"question": question.question, "answers": question.answers}
        rows.append({"context": question.context, "split": split, "items": [item]})
    return Inspection(
        format=plan.format,
        kind="questions",
        images=0,
        items=len(questions),
        splits=_count_by_split(placed.split for placed in questions),
        splits_are_given=splits_are_given,
        problems=_list_problems(examples_by_problem),
        plan=plan.summarize(),
        rows=rows,
    )


def _count_by_split(splits: Iterable[str | None]) -> dict[str, int]:
    counts = Counter(splits)
    return {split: counts[split] for split in SPLITS if counts[split]}


def _list_problems(examples_by_problem: dict[str, list[str]]) -> list[Problem]:
    return [
        Problem(kind, len(examples), examples) for kind, examples in examples_by_problem.items() if examples
    ]


def _describe_entry(entry: Entry, kind: kinds.Kind) -> dict[str, Any]:
    if kind is kinds.LABELS:
        items = [name for name, _ in entry.items]
    else:
        items = [_drop_storage_keys(item) for item in entry.items]
    return {"image": entry.file, "split": entry.split, "items": items}


def _drop_storage_keys(item: Any) -> Any:
    """Returns the item without what only says how it was stored."""
    if not isinstance(item, dict):
        return item
    return {key: value for key, value in item.items() if key not in ("row", "is_chat")}


def _find_duplicates(
    entries: list[Entry], usable: list[Entry], images: LocatedImages, may_share: bool
) -> dict[str, list[str]]:
    """Returns the entries that share an id, a name, a picture or a text, by the problem that this is."""
    contents_of = make_content_lookup(usable, images)

    def whole_content_of(entry: Entry) -> Hashable:
        contents = contents_of(entry)
        return (
            tuple(contents) if entry.image_entries() else contents[0]
        )  # A text's prompts follow its digest.

    same_content = _group_alike(usable, whole_content_of)
    same_id = _group_alike(entries, lambda entry: str(entry.id))
    if may_share:
        same_id = [group for group in same_id if len({entry.file for entry in group}) > 1]
    elif repeated_names(entries):
        same_id += _group_alike(entries, lambda entry: entry.file)
    copied_texts = [
        entry for entry in find_copies(usable, ["train"], contents_of) if not entry.image_entries()
    ]
    return {
        "duplicate images": _describe_groups(group for group in same_content if not _spans_splits(group)),
        "ids shared between splits": _describe_groups(filter(_spans_splits, same_id)),
        "questions shared between splits": [entry.items[0]["question"] for entry in copied_texts],
        "images shared between splits": _describe_groups(
            group for group in same_content if _spans_splits(group) and group[0].image_entries()
        ),
    }


def _group_alike(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Returns each group of two or more entries with the same key."""
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _spans_splits(group: list[Entry]) -> bool:
    return len({entry.split for entry in group}) > 1


def _describe_groups(groups: Iterable[list[Entry]]) -> list[str]:
    descriptions = []
    for group in groups:
        descriptions.append(" = ".join(f"{entry.file} ({entry.split})" for entry in group))
    return list(dict.fromkeys(descriptions))


def _find_repeated_items(entries: Sequence[Entry]) -> list[str]:
    repeats = []
    for entry in entries:
        counts = Counter(json.dumps(_drop_storage_keys(item), ensure_ascii=False) for item in entry.items)
        repeats += [f"{entry.file}: {item}" for item, count in counts.items() if count > 1]
    return repeats


def _measure_captions(captions: list[Any], max_length: int | None, vocabulary_size: int) -> dict[str, float]:
    """Returns their lengths in words, and the share that a captioner with that `max_length` would cut."""
    texts = [plain_words(caption) for caption in captions]
    word_counts = np.array([len(text.split()) for text in texts])
    lengths = {
        "shortest": float(word_counts.min()),
        "median": float(np.median(word_counts)),
        "longest": float(word_counts.max()),
    }
    if max_length is None:
        return lengths
    too_long = []
    if word_counts.any():
        tokenizer = Tokenizer(train_tokenizer(texts, vocabulary_size))
        too_long = [text for text in texts if len(tokenizer.encode(text)) > max_length]
    return lengths | {"max_length": max_length, "cut_share": len(too_long) / len(texts)}
