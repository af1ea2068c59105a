"""Gives a conversation one entry, although it has several images or none."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from purestep.data.formats.entries import Annotations, Entry, as_list
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.plan import Plan
from purestep.utils import archives


@dataclass(frozen=True)
class Place:
    """Stands among an image's items until the files are joined, since only then has each image its name."""

    item: dict[str, Any]
    index: int
    images: int  # of the whole conversation


def join_images(annotations: Annotations) -> None:
    """Replaces the places that `read_rows` has left by an entry for each list of images, even none."""
    places: dict[int, list[tuple[Place, Entry, dict[str, Any]]]] = {}
    plain_entries = []
    for entry in annotations.entries:
        if not any(isinstance(item, Place) for item in entry.items):
            plain_entries.append(entry)
            continue
        rest = replace(entry, items=[], columns=())
        for item, columns in zip(entry.items, entry.columns or [{}] * len(entry.items), strict=True):
            if isinstance(item, Place):
                places.setdefault(id(item.item), []).append((item, entry, columns))
            else:
                rest.extend([item], [columns])
        if rest.items:
            plain_entries.append(rest)

    joined: dict[tuple[str, str | None], Entry] = {}
    for members in places.values():
        members.sort(key=lambda member: member[0].index)
        place, first, columns = members[0]
        if len(members) < place.images:
            continue  # One of its images is listed as broken, or as in no split's list.
        pictures = [replace(entry, items=[], columns=()) for _, entry, _ in members[: place.images]]
        name = " + ".join(picture.file for picture in pictures)
        entry = joined.setdefault((name, first.split), Entry(name, name, [], first.split, pictures=pictures))
        entry.extend([place.item], [columns])
    annotations.entries = [*plain_entries, *joined.values()]


def name_texts(annotations: Annotations) -> None:
    """Gives each conversation without images an entry, which is named by its text.

    Copies so get one name, and one split, wherever they stand in the file.
    """
    named: dict[tuple[str, str | None], Entry] = {}
    for unnamed in (entry for entry in annotations.entries if not entry.image_entries()):
        for item, columns in zip(unnamed.items, unnamed.columns, strict=True):
            content = json.dumps([item["turns"], item["answers"]], sort_keys=True)
            name = f"text-{hashlib.sha256(content.encode()).hexdigest()[:12]}"
            entry = named.setdefault((name, unnamed.split), Entry(name, name, [], unnamed.split, pictures=[]))
            entry.extend([item], [columns])
    times = Counter(name for name, _ in named)
    for (name, split), entry in named.items():
        if times[name] > 1:
            entry.id = entry.file = f"{name}-{split}"
    annotations.entries = [*(x for x in annotations.entries if x.image_entries()), *named.values()]


def digest_in_name(name: str) -> str:
    """Returns the part of a name from `name_texts` that stands for the text, without any split."""
    return "-".join(name.split("-")[:2])


def doubt_lost_images(annotations: Annotations, plan: Plan) -> None:
    """Data whose images stand in a column of an unusual name mustn't pass for text alone."""
    entries = annotations.entries
    if plan.stated.columns_of("file") is not None or any(entry.image_entries() for entry in entries):
        return
    rows = [row for entry in entries[:100] for row in entry.columns]
    suspects = [
        name
        for row in rows
        for name, value in row.items()
        if value not in (None, "", [])
        and name not in plan.used_columns
        and (re.search("ima?g|photo|picture", name.lower()) or _names_an_image(value))
    ]
    is_chat = any(item.get("is_chat") for entry in entries[:100] for item in entry.items)
    if plan.columns.get("question_id") == ["id"] and not is_chat and has_images_beside(plan.path):
        suspects.append("id")
    if suspects:
        plan.doubt(
            f"No row of {plan.path} has an image, unless its column {suspects[0]!r} names them.",
            [f"--columns=image={suspects[0]}", "--columns=image="],
        )


def has_images_beside(path: Path) -> bool:
    return any(files_below(path if archives.is_dir(path) else path.parent, IMAGE_SUFFIXES, SEARCH_DEPTH))


def _names_an_image(value: Any) -> bool:
    return any(isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES) for name in as_list(value))
