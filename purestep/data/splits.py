"""A data set: annotations joined with their images, and divided into splits."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from purestep.base.errors import listed, require, require_int, some
from purestep.base.strings import Strings
from purestep.data.annotations.entries import SPLITS, Annotations, Entry, list_images
from purestep.data.annotations.locating import Located, data_folder, locate
from purestep.data.columns import complete_columns
from purestep.data.images.loading import ImageFiles, Images
from purestep.data.images.regions import Precomputed
from purestep.data.kinds import Kind
from purestep.data.reading.plan import describe
from purestep.data.reading.stated import Names, Stated
from purestep.data.scenes.scenes import Scene, SceneImages, make_scene

log = logging.getLogger("purestep")

_MOST_HELD_OUT = 5000


class Split:
    """Images in the order of their names, so that the order of an annotation file's rows doesn't matter.

    An `index` counts images. An `item_index` counts the items of all images, one after another.
    With conversations, an `index` counts entries of any number of images, which `image_indices` gives.
    """

    def __init__(self, entries: Sequence[Entry], images: Images, source: Annotations) -> None:
        self.images, self.format, self.declared_classes = images, source.format, source.classes
        self.plan = source.plan.summary() if source.plan.kind else None
        self.names = Strings(entry.file for entry in entries)
        self._ids = Strings(json.dumps(entry.id) for entry in entries)
        self._items = Strings(json.dumps(item) for entry in entries for item in entry.items)
        self._columns = Strings(json.dumps(row) for entry in entries for row in entry.columns)
        self._item_columns = source.item_columns
        self._starts = np.cumsum([0, *(len(entry.items) for entry in entries)])
        self.used_columns = source.plan.used_columns
        self.image_names = Strings(image.file for entry in entries for image in entry.image_entries())
        self._image_starts = np.cumsum([0, *(len(entry.image_entries()) for entry in entries)])

    def __len__(self) -> int:
        return len(self.names)

    def id(self, index: int) -> int | str:
        return json.loads(self._ids[index])

    def image_indices(self, index: int) -> range:
        return range(self._image_starts[index], self._image_starts[index + 1])

    def item_indices(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def items(self, index: int) -> list[Any]:
        return [self.item(item_index) for item_index in self.item_indices(index)]

    def item(self, item_index: int) -> Any:
        return json.loads(self._items[item_index])

    def columns(self, item_index: int) -> dict[str, Any]:
        """Returns the columns of an item's row."""
        return json.loads(self._columns[item_index]) if len(self._columns) else {}

    def image_columns(self, index: int) -> dict[str, Any]:
        """A column that differs between the rows of any image is a list, with a value for each item."""
        rows = list(map(self.columns, self.item_indices(index)))
        return {
            name: [row[name] for row in rows] if name in self._item_columns else value
            for name, value in (rows[0] if rows else {}).items()
        }

    def image_of(self, item_index: int) -> int:
        return int(np.searchsorted(self._starts, item_index, "right")) - 1

    def item_count(self) -> int:
        return len(self._items)

    def all_items(self) -> Iterator[Any]:
        return map(json.loads, self._items)

    def most_items(self) -> int:
        return int(np.diff(self._starts).max())


@dataclass(frozen=True)
class Data:
    """How the data is read.

    `image_dir` says where the images lie, if not in or below the annotations' folder.
    `held_out` is the fraction of images for each of val and test where the data names no such split.
    Up to `max_missing` of the images may be absent: they are listed and left out.
    Broken rows and unreadable images are listed and refused, or with `skip_broken` left out.
    `shuffle_images` gives each example another's image: the control for whether a model looks at all.
    `scenes` gives the sizes of the built-in train, val and test splits.
    `max_images` keeps a random subset of train, val and test. A larger one contains each smaller one.

    The rest state parts of the reading that are otherwise told from the data, and each has a flag.
    `files` lists the annotation files or shards in the folder, with `*` for anything. `format`, `encoding`
    and a workbook's `sheet` are names. `columns` is such as {"image": "img_id", "caption": "alt_text"}, and
    `split_names` such as {"train": ["fold1", "fold2"], "val": "fold3"}. `split_by="row"` allows an image in
    several splits. `label_separator` stands between several labels in one cell, or is "none".
    """

    image_dir: str | None = None
    held_out: float = 0.1
    split_seed: int = 0
    max_missing: float = 0.01
    skip_broken: bool = False
    shuffle_images: bool = False
    scenes: tuple[int, int, int] = (8000, 500, 500)
    max_images: tuple[int | None, int | None, int | None] = (None, None, None)
    files: Sequence[str] = ()
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    columns: Names | None = None
    split_names: Names | None = None
    split_by: str = "image"
    label_separator: str | None = None

    # A run may change these when it resumes: digests guard the content.
    MUTABLE_ON_RESUME = ("image_dir", "files", "format", "encoding", "sheet", "columns")

    def __post_init__(self) -> None:
        self.stated()
        require(0 < self.held_out < 0.5, "Data.held_out must be above 0 and below 0.5.")
        require(len(self.scenes) == 3, "Data.scenes must give three sizes: train, val and test.")
        for size in self.scenes:
            require_int("Each of Data.scenes", size, minimum=0)
        require(
            isinstance(self.max_images, list | tuple) and len(self.max_images) == 3,
            "Data.max_images must give three sizes, of train, val and test, such as (500, 300, None).",
        )
        for limit in self.max_images:
            require_int("Each of Data.max_images", 0 if limit is None else limit, minimum=0)

    def stated(self) -> Stated:
        return Stated(**{field.name: getattr(self, field.name) for field in fields(Stated)})

    def load(
        self,
        kind: Kind,
        path: Path | None,
        cache_dir: Path,
        features: Precomputed | None = None,
        train_on: Sequence[str] = ("train",),
        whole: bool = False,
    ) -> dict[str, Split]:
        """The splits that aren't empty, or the `whole` as one named "all".

        The split "train" joins those in `train_on`. With `features`, they stand in for the images.
        """
        groups = {"all": SPLITS} if whole else {"train": train_on, "val": ["val"], "test": ["test"]}
        if path is None:
            require(features is None, "Precomputed features need annotations: give --data.")
            source, made = self._scenes(kind)
        else:
            source, located = self._read(kind, path, cache_dir, features)

        if not whole:
            source.entries = self._subset(source.entries)

        def split(members: list[Entry]) -> Split:
            names = [image.file for entry in members for image in entry.image_entries()]
            if self.shuffle_images:
                names = [names[i] for i in np.random.default_rng(self.split_seed).permutation(len(names))]
            if path is None:
                return Split(members, SceneImages([made[name] for name in names]), source)
            files = [located.files[name] for name in names]
            return Split(members, ImageFiles((x for x, _ in files), (digest for _, digest in files)), source)

        members = {name: [e for e in source.entries if e.split in parts] for name, parts in groups.items()}
        return {name: split(entries) for name, entries in members.items() if entries}

    def _subset(self, entries: list[Entry]) -> list[Entry]:
        dropped: set[int] = set()
        for split, limit in zip(SPLITS, self.max_images, strict=True):
            if limit is not None:
                members = self._shuffled([entry for entry in entries if entry.split == split])
                dropped.update(map(id, members[limit:]))
                if limit < len(members):
                    log.info(f"Data.max_images keeps {limit} of the {len(members)} {split} images.")
        return [entry for entry in entries if id(entry) not in dropped]

    def _shuffled(self, entries: list[Entry]) -> list[Entry]:
        """By a hash of the name, so that other images don't change the order."""

        def rank(entry: Entry) -> bytes:
            label = f"{self.split_seed} {Path(entry.file).stem}"
            return hashlib.sha256(label.encode(errors="surrogatepass")).digest()

        return sorted(entries, key=rank)

    def _scenes(self, kind: Kind) -> tuple[Annotations, dict[str, Scene]]:
        entries, made = [], {}
        for split, size in zip(SPLITS, self.scenes, strict=True):
            for index in range(size):
                name = f"{split}-{index}"
                made[name], items = kind.of_scene(make_scene(split, index))
                entries.append(Entry(name, name, items, split))
        return Annotations("scenes", entries), made

    def _read(
        self, kind: Kind, path: Path, cache_dir: Path, features: Precomputed | None
    ) -> tuple[Annotations, Located]:
        source = kind.read(path, self.stated())
        root = self.root(source, features)
        log.info(describe(source.plan.summary()))
        source.plan.require_settled()
        self.skip_or_refuse(source.broken, f"row(s) of {path}")
        if unlisted := [entry.file for entry in source.unlisted]:
            log.warning(
                f"{path}: {len(unlisted)} image(s) in no split's list are left out: {some(unlisted)}."
            )
        if blank := drop_blank_items(source, kind):
            log.warning(f"{path}: blank {kind.name} are left out, for {some(blank)}.")
        if kind.with_columns:
            complete_columns(source)
        for entry in () if kind.with_columns else source.entries:
            entry.columns = ()
        entries = sorted(source.entries, key=lambda entry: entry.file)
        repeated = repeated_names(entries)
        require(
            not repeated or self.split_by == "row",
            f"{path}: these images are in more than one split: {some(repeated)}. If the data is split by "
            "row on purpose, give --split_by=row.",
        )

        images = list_images(entries)
        located = locate(images, root, features, cache_dir)
        if located.missing:
            problem = (
                f"{len(located.missing)} of the {len(images)} images in {path} have no "
                f"{'features in' if features else 'file below'} {located.root}: {some(located.missing)}."
            )
            setting = "Precomputed.path" if features else "Data.image_dir"
            require(
                len(located.missing) <= self.max_missing * len(images),
                f"{problem} Bind {setting} to their folder, or raise Data.max_missing.",
            )
            log.warning(f"{problem} They are left out.")
        self.skip_or_refuse(located.unreadable, "image(s)")
        source.entries = [entry for entry in entries if located.has_images_of(entry)]
        self.complete_splits(source.entries, path)
        return source, located

    def root(self, source: Annotations, features: Precomputed | None) -> Path:
        """The folder that the images' names count from. It completes the plan."""
        plan = source.plan
        root = Path(self.image_dir).expanduser() if self.image_dir else data_folder(plan.path)
        if not all(image.location for entry in source.entries for image in entry.image_entries()):
            plan.image_folder = str(features.root(root) if features else root)
        named = {entry.split for entry in source.entries}
        if "val" not in named:
            held = "val" if any(named) else "each of val and test"
            plan.splits_from.append(f"{self.held_out:.0%} held out for {held}, by the images' names")
        if self.split_by == "row" and (shared := repeated_names(source.entries)):
            plan.note(f"{len(shared):,} image(s) are shared between splits.")
        return root

    def skip_or_refuse(self, messages: list[str], what: str) -> None:
        if messages:
            problem = f"{len(messages)} {what} can't be read:{listed(messages)}\n"
            require(self.skip_broken, f"{problem}Fix them, or leave them out with Data.skip_broken=True.")
            log.warning(f"{problem}They are left out.")

    def held_out_count(self, size: int) -> int:
        return min(max(1, round(self.held_out * size)), _MOST_HELD_OUT)

    def complete_splits(self, entries: list[Entry], path: Path) -> None:
        """Holds out val images if the data names none, and test images too if it names no split at all."""
        named = {entry.split for entry in entries}
        unnamed = [entry.file for entry in entries if entry.split is None]
        require(len(named) == 1 or not unnamed, f"{path} gives most images a split, but not {some(unnamed)}.")
        if "val" in named:
            return
        pool = self._shuffled([entry for entry in entries if entry.split != "test"])
        count = self.held_out_count(len(pool))
        labels = ["val"] * count + ["test"] * (count if unnamed else 0)
        for index, entry in enumerate(pool):
            entry.split = labels[index] if index < len(labels) else "train"


def drop_blank_items(source: Annotations, kind: Kind) -> list[str]:
    """Also drops the images that are left with none. Returns the names of those that had a blank one."""
    needs_items = kind.needs_items and not source.is_unlabelled
    blank = [
        entry.file for entry in source.entries if not all(entry.items) or (needs_items and not entry.items)
    ]
    for entry in source.entries if blank else ():
        entry.columns = list(compress(entry.columns, entry.items))
        entry.items = list(filter(None, entry.items))
    source.entries = [entry for entry in source.entries if entry.items or not needs_items]
    return blank


def repeated_names(entries: Sequence[Entry]) -> list[str]:
    return [file for file, count in Counter(entry.file for entry in entries).items() if count > 1]
