"""A data set: annotations joined with their images, and divided into splits."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from purestep.data import faults
from purestep.data.column_types import complete_columns
from purestep.data.formats.entries import SPLITS, Annotations, Entry, list_images, repeated_names
from purestep.data.formats.image_paths import image_root
from purestep.data.hold_out import contents_in, find_copies, hold_out, leave_out_copies
from purestep.data.image_lookup import Located, locate
from purestep.data.images.checking import require_known_depth
from purestep.data.images.loading import ImageFiles
from purestep.data.images.regions import Precomputed
from purestep.data.kinds import Kind
from purestep.data.packed_split import Split
from purestep.data.scenes.scenes import SceneImages, make_scene
from purestep.data.split_cache import SplitCache
from purestep.data.tables.plan import describe
from purestep.data.tables.reading_settings import ReadingSettings
from purestep.utils.errors import require, require_int, some

log = logging.getLogger("purestep")

_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Data(ReadingSettings):
    """How the data is read.

    `image_dir` says where the images lie, if not in or below the annotations' folder.
    `held_out` is the fraction of images for each of val and test where the data names no such split.
    Up to `max_missing` of the training images may be absent: they are listed and left out.
    Broken rows and unreadable images are listed and refused. `skip_broken=True` leaves those of train out,
    and a list such as ["train", "test"] also whatever can't be used of the splits that it names.
    `shuffle_images` gives each example another's image: the control for whether a model looks at all.
    `scenes` gives the sizes of the built-in train, val and test splits.
    `max_images` keeps a random subset of train, val and test. A larger one contains each smaller one.

    The rest state parts of the reading that are otherwise told from the data, and each has a flag.
    `files` lists the annotation files or shards in the folder, with `*` for anything. `format`, `encoding`
    and a workbook's `sheet` are names. `columns` is such as {"image": "img_id", "caption": "alt_text"}, and
    `split_names` such as {"train": ["fold1", "fold2"], "val": "fold3"}. `split_by="row"` allows an image in
    several splits. `label_separator` stands between several labels in one cell, or is "none".
    `labels_per_image` is "one" or "several", and `label_case` "keep" or "ignore". `decimal_mark` is "point",
    "comma" or "none". `image_path` is a pattern such as "{split}/{id}/{image}", and `join` another table
    with its key, such as "images.csv:image_id". `image_bits` says how many bits 16-bit images use.
    """

    held_out: float = 0.1
    split_seed: int = 0
    max_missing: float = 0.01
    skip_broken: bool | Sequence[str] = False
    shuffle_images: bool = False
    scenes: tuple[int, int, int] = (8000, 500, 500)
    max_images: tuple[int | None, int | None, int | None] = (None, None, None)

    # A run may change these when it resumes: digests guard the content.
    MUTABLE_ON_RESUME = ("image_dir", "files", "format", "encoding", "sheet", "columns", "image_path", "join")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.held_out < 0.5, "Data.held_out must be above 0 and below 0.5.")
        require(
            isinstance(self.skip_broken, bool)
            or (isinstance(self.skip_broken, list | tuple) and all(x in SPLITS for x in self.skip_broken)),
            "Data.skip_broken must be True, False or a list of splits, such as ['train', 'test'].",
        )
        require(len(self.scenes) == 3, "Data.scenes must give three sizes: train, val and test.")
        for size in self.scenes:
            require_int("Each of Data.scenes", size, minimum=0)
        require(
            isinstance(self.max_images, list | tuple) and len(self.max_images) == 3,
            "Data.max_images must give three sizes, of train, val and test, such as (500, 300, None).",
        )
        for limit in self.max_images:
            require_int("Each of Data.max_images", 0 if limit is None else limit, minimum=0)

    def stated(self) -> ReadingSettings:
        return ReadingSettings(**{field.name: getattr(self, field.name) for field in fields(ReadingSettings)})

    def skipped_splits(self) -> list[str]:
        """Returns the splits from which what is broken may be left out."""
        if isinstance(self.skip_broken, bool):
            return ["train"] if self.skip_broken else []
        return list(self.skip_broken)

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
        if path is None:
            require(features is None, "Precomputed features need annotations: give --data.")
            return self._make_scenes(kind, train_on)
        settings = (self, kind.name, kind[2:], tuple(train_on), whole)
        cache = None if features or self.image_dir or self.join else SplitCache(path, settings, cache_dir)
        if cache and (splits := cache.read()):
            plan = next(iter(splits.values())).plan or {}
            log.info(describe(plan))
            for warning in plan["warnings"]:
                log.warning(warning)
            return splits

        source, located = self._read(kind, path, cache_dir, features, whole)
        if not whole:
            self.complete_splits(source, kind, located)
            if self.split_by != "row":
                leave_out_copies(source, located)
            source.entries = self._subset(source.entries)
        source.plan.require_settled()
        splits, members = {}, self._take_splits(source, train_on, whole)
        if "val" in train_on and members.keys() >= {"train", "test"} and self.split_by != "row":
            compared = members["train"] + members["test"]
            copies = find_copies(compared, train_on, contents_in(compared, located))
            dropped = set(map(id, copies))  # Those of val still count for its own score.
            members["train"] = [entry for entry in members["train"] if id(entry) not in dropped]
        for name, entries in members.items():
            images = located.files(self._image_names(entries), self.image_bits)
            splits[name] = Split(_drained(entries), images, source)
        if cache:
            cache.write(splits)
        return splits

    def open_images(self, paths: Iterable[str], cache_dir: Path) -> ImageFiles:
        """Returns the images of a prediction, which are read as the data's own were."""
        images = ImageFiles(paths, bits=self.image_bits)
        require_known_depth(images.checks(cache_dir), self.image_bits, "this prediction")
        return images

    def _take_splits(
        self, source: Annotations, train_on: Sequence[str], whole: bool
    ) -> dict[str, list[Entry]]:
        """Moves the source's entries into the splits that aren't empty."""
        groups = {"all": SPLITS} if whole else {"train": train_on, "val": ["val"], "test": ["test"]}
        members = {name: [x for x in source.entries if x.split in parts] for name, parts in groups.items()}
        source.entries = []
        return {name: entries for name, entries in members.items() if entries}

    def _image_names(self, entries: list[Entry]) -> list[str]:
        return self.shown_images([image.file for entry in entries for image in entry.image_entries()])

    def shown_images(self, names: list[str]) -> list[str]:
        """Returns the image that is shown in the place of each of a split's: its own, unless shuffled."""
        if self.shuffle_images:
            return [names[index] for index in np.random.default_rng(self.split_seed).permutation(len(names))]
        return names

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
        has_one_name = len({entry.file.rpartition("/")[2] for entry in entries[:100]}) == 1

        def rank(entry: Entry) -> bytes:
            label = f"{self.split_seed} {entry.file if has_one_name else Path(entry.file).stem}"
            return hashlib.sha256(label.encode(errors="surrogatepass")).digest()

        return sorted(entries, key=rank)

    def _make_scenes(self, kind: Kind, train_on: Sequence[str]) -> dict[str, Split]:
        entries, made = [], {}
        for split, size in zip(SPLITS, self.scenes, strict=True):
            for index in range(size):
                name = f"{split}-{index}"
                made[name], items = kind.of_scene(make_scene(split, index))
                entries.append(Entry(name, name, items, split))
        source = Annotations("scenes", self._subset(entries))
        return {
            name: Split(members, SceneImages([made[x] for x in self._image_names(members)]), source)
            for name, members in self._take_splits(source, train_on, whole=False).items()
        }

    def _read(
        self, kind: Kind, path: Path, cache_dir: Path, features: Precomputed | None, whole: bool
    ) -> tuple[Annotations, Located]:
        """Returns the examples that can be used, sorted by name, and their images."""
        source = kind.read(path, self.stated())
        plan, root = source.plan, self.root(source, features)
        log.info(describe(plan.summary()))
        plan.refuse_doubts()
        repeated = repeated_names(source.entries)
        require(
            not repeated or self.split_by == "row",
            f"{path}: these images are in more than one split: {some(repeated)}. If the data is split by "
            "row on purpose, give --split_by=row.",
        )
        if whole:  # All of it is scored.
            source.broken = [fault._replace(split="test") for fault in source.broken]
            for entry in source.entries:
                entry.split = "test"
        named = {entry.split for entry in source.entries}
        faults.leave_out_rows(source, kind, self.skipped_splits(), named)
        if kind.with_columns:
            complete_columns(source)
        for entry in () if kind.with_columns else source.entries:
            entry.columns = ()

        source.entries.sort(key=lambda entry: entry.file)
        located = locate(list_images(source.entries), root, features, cache_dir, plan)
        plan.refuse_doubts()
        faults.leave_out_images(
            source, located, bool(features), self.max_missing, self.skipped_splits(), named
        )
        require_known_depth(located.checks, self.image_bits, path)
        return source, located

    def root(self, source: Annotations, features: Precomputed | None) -> Path:
        """The folder that the images' names count from. It completes the plan."""
        plan, root = source.plan, image_root(source.plan)
        if not all(image.location for entry in source.entries for image in entry.image_entries()):
            plan.image_folder = str(features.root(root) if features else root)
        named = {entry.split for entry in source.entries}
        if "val" not in named:
            held = "val" if any(named) else "each of val and test"
            plan.splits_from.append(f"{self.held_out:.0%} held out for {held}, with equal pictures together")
        if self.split_by == "row" and (shared := repeated_names(source.entries)):
            plan.note(f"{len(shared):,} image(s) are shared between splits.")
        return root

    def held_out_count(self, size: int) -> int:
        return min(max(1, round(self.held_out * size)), _MOST_HELD_OUT)

    def complete_splits(self, source: Annotations, kind: Kind, located: Located | None) -> None:
        """Holds out val images if the data names none, and test images too if it names no split at all.

        Without the `located` images, each name counts as another picture.
        """
        named = {entry.split for entry in source.entries}
        unnamed = [entry.file for entry in source.entries if entry.split is None]
        require(
            len(named) == 1 or not unnamed,
            f"{source.plan.path} gives most images a split, but not {some(unnamed)}.",
        )
        if "val" in named:
            return
        pool = self._shuffled([entry for entry in source.entries if entry.split != "test"])
        sizes = dict.fromkeys(["val", "test"] if unnamed else ["val"], self.held_out_count(len(pool)))
        # An example without a label would be lacking from the score.
        unlabelled = {id(entry) for entry in faults.find_unlabelled(source, kind) if entry.split != "test"}
        contents = contents_in(pool, located) if located else lambda entry: [entry.file]
        hold_out(pool, sizes, contents, unlabelled if len(unlabelled) < len(pool) else ())
        if len(pool) > len(sizes) and not any(entry.split == "train" for entry in pool):
            source.plan.warnings.append(
                f"The {len(pool):,} examples of {source.plan.path} have so few different pictures or texts "
                "that none is left to train on. Name the splits in the data, and give --split_by=row."
            )


def _drained(entries: list[Entry]) -> Iterator[Entry]:
    """Empties the list as it goes, so that the entries and their packed form aren't both held in full."""
    entries.reverse()
    while entries:
        yield entries.pop()
