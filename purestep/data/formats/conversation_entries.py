"""Gives a conversation one entry, although it has several images or none."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import Annotations, Entry, as_list, is_image_name
from purestep.data.formats.turns import Turn, make_turn
from purestep.data.images.file_search import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import FIRST_ROWS
from purestep.utils import archives
from purestep.utils.hashing import hash_json


@dataclass(frozen=True)
class ImageSlot:
    """An image's place in a conversation that doesn't have exactly one image.

    It stands among the image's items until all files are read, since only then has each image its final name.

    Attributes:
        item: the conversation.
        index: which of its images this is.
        image_count: how many images it has.
    """

    item: dict[str, Any]
    index: int
    image_count: int


def join_images(annotations: Annotations) -> None:
    """Replaces the `ImageSlot`s in the `annotations` by an entry for each list of images, even none."""
    # By the conversation's `id`: each of its slots, with the entry that holds it and its row's other columns.
    slots_by_item: dict[int, list[tuple[ImageSlot, Entry, dict[str, Any]]]] = {}
    plain_entries = []
    for entry in annotations.entries:
        if not any(isinstance(item, ImageSlot) for item in entry.items):
            plain_entries.append(entry)
            continue
        rest = replace(entry, items=[], columns=())
        rows = entry.columns or [{}] * len(entry.items)
        for item, columns in zip(entry.items, rows, strict=True):
            if isinstance(item, ImageSlot):
                slots_by_item.setdefault(id(item.item), []).append((item, entry, columns))
            else:
                rest.extend([item], [columns])
        if rest.items:
            plain_entries.append(rest)

    joined_entries: dict[tuple[str, str | None], Entry] = {}
    for slots in slots_by_item.values():
        slots.sort(key=lambda member: member[0].index)
        slot, first_image, columns = slots[0]
        if len(slots) < slot.image_count:
            continue  # One of its images is listed as broken, or as in no split's list.
        pictures = [replace(entry, items=[], columns=()) for _, entry, _ in slots[: slot.image_count]]
        name = " + ".join(picture.file for picture in pictures)
        split = first_image.split
        entry = joined_entries.setdefault((name, split), Entry(name, name, [], split, pictures=pictures))
        entry.extend([slot.item], [columns])
    annotations.entries = [*plain_entries, *joined_entries.values()]


def name_texts(annotations: Annotations) -> None:
    """Gives each conversation without images in the `annotations` an entry, which is named by its text.

    Copies so get one name, and one split, wherever they stand in the file.
    """
    with_images = []
    texts: dict[tuple[str, str | None], Entry] = {}
    for entry in annotations.entries:
        if entry.image_entries():
            with_images.append(entry)
            continue
        for item, columns in zip(entry.items, entry.columns, strict=True):
            name = f"text-{hash_json([_list_whole_turns(item), item['answers']], digits=12)}"
            text = texts.setdefault((name, entry.split), Entry(name, name, [], entry.split, pictures=[]))
            text.extend([item], [columns])
    split_counts = Counter(name for name, _ in texts)
    for (name, split), text in texts.items():
        if split_counts[name] > 1:
            text.id = text.file = f"{name}-{split}"
    annotations.entries = [*with_images, *texts.values()]


def _list_whole_turns(item: dict[str, Any]) -> list[Turn]:
    """Returns an item's turns. A pair has those of its chosen conversation, as cross-entropy reads it."""
    if "rejected" not in item:
        return item["turns"]
    turns = [{name: value for name, value in turn.items() if name != "loss"} for turn in item["turns"]]
    return [*turns, make_turn("assistant", item["answers"][0])]


def digest_in_name(name: str) -> str:
    """Returns the part of a `name` from `name_texts` that stands for the text, without any split."""
    return "-".join(name.split("-")[:2])


def doubt_lost_images(annotations: Annotations, plan: Plan) -> None:
    """Adds a doubt to the `plan` if the `annotations` have no image, but a column seems to name some."""
    entries = annotations.entries
    if plan.settings.columns_of("file") is not None or any(entry.image_entries() for entry in entries):
        return
    suspects = []
    is_chat = False
    for entry in entries[:FIRST_ROWS]:
        for row in entry.columns:
            suspects += [name for name in row if _may_name_images(name, row[name], plan)]
        if any(item.get("is_chat") for item in entry.items):
            is_chat = True
    if plan.columns.get("question_id") == ["id"] and not is_chat and has_images_beside(plan.path):
        suspects.append("id")
    if suspects:
        plan.add_doubt(
            f"No row of {plan.path} has an image, unless its column {suspects[0]!r} names them.",
            [f"--columns=image={suspects[0]}", "--columns=image="],
        )


def has_images_beside(path: Path) -> bool:
    """Returns whether there is any image in or below the folder at `path`, or that of the file there."""
    return any(files_below(path if archives.is_dir(path) else path.parent, IMAGE_SUFFIXES, SEARCH_DEPTH))


def _may_name_images(column: str, value: Any, plan: Plan) -> bool:
    if value in (None, "", []) or column in plan.used_columns:
        return False
    return bool(re.search("ima?g|photo|picture", column.lower())) or any(map(is_image_name, as_list(value)))
