"""A data set's settings, and `Data.load`, which reads its annotations, finds their images and splits them.

`Data._load_files` has the steps in their order. To see how the first reads a file, go on in
`formats/readers.py`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from purestep.data.column_types import complete_columns
from purestep.data.copies import drop_copies_of_test, leave_out_copies
from purestep.data.faults import leave_out_faulty_rows, leave_out_lost_images
from purestep.data.formats.entries import Annotations, Entry, list_images, repeated_names
from purestep.data.formats.image_paths import image_root
from purestep.data.formats.readers import read_annotations
from purestep.data.hold_out import complete_splits, gather_splits, limit_splits, record_splitting
from purestep.data.image_lookup import LocatedImages, locate_images, record_image_folder
from purestep.data.images.image_checks import require_known_depth
from purestep.data.images.image_files import ImageFiles
from purestep.data.images.regions import Precomputed
from purestep.data.kinds import Kind
from purestep.data.packed_split import Split
from purestep.data.scenes.scenes import SceneImages, make_scene
from purestep.data.split_cache import SplitCache
from purestep.data.tables.plan import describe_plan
from purestep.data.tables.reading_settings import SPLITS, ReadingSettings
from purestep.utils.errors import join_some, require, require_int

log = logging.getLogger("purestep")


@dataclass(frozen=True)
class Data(ReadingSettings):
    """How the data is read, and divided into splits.

    Besides the settings below, it has one for each flag that states how files are read, such as `image_dir`,
    `files`, `columns` and `join`. `purestep inspect --help` describes those. In gin, `files` is a list,
    `columns` is such as {"image": "img_id", "caption": "alt_text"}, and `split_names` such as
    {"train": ["fold1", "fold2"], "val": "fold3"}.

    Attributes:
        held_out: the fraction of the images for each of val and test, where the data names no such split.
        split_seed: seeds the choice of those images, of `max_images` and of `shuffle_images`.
        max_missing: the fraction of the training images that may be absent. They are listed and left out.
        skip_broken: by default, broken rows and unreadable images are listed and refused. True leaves those
            of train out, and a list such as ["train", "test"] whatever can't be used of the splits it names.
        shuffle_images: gives each example another's image, as the control for whether a model looks at all.
        scenes: the sizes of the built-in train, val and test splits.
        max_images: keeps a random subset of train, val and test. A larger one contains each smaller one.

    Example:
        >>> from purestep.data.kinds import CAPTIONS
        >>> splits = Data(scenes=(4, 2, 0)).load(CAPTIONS, path=None, cache_dir=Path("unused"))
        >>> {name: len(split) for name, split in splits.items()}
        {'train': 4, 'val': 2}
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
        lists_splits = isinstance(self.skip_broken, list | tuple) and all(
            name in SPLITS for name in self.skip_broken
        )
        require(
            isinstance(self.skip_broken, bool) or lists_splits,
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
            if limit is not None:
                require_int("Each of Data.max_images", limit, minimum=0)

    def __repr__(self) -> str:
        # A run's definition holds this text if a gin constant has a `Data`, so the order mustn't change. It
        # is that of the constructor, in which the keyword-only fields come last.
        names = [field.name for field in sorted(fields(self), key=lambda field: bool(field.kw_only))]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def load(
        self,
        kind: Kind,
        path: Path | None,
        cache_dir: Path,
        features: Precomputed | None = None,
        train_on: Sequence[str] = ("train",),
        whole: bool = False,
    ) -> dict[str, Split]:
        """Reads a data set, and returns those of "train", "val" and "test" that aren't empty.

        Args:
            kind: the kind of annotation, such as `kinds.CAPTIONS`.
            path: the file or folder, or None for the built-in scenes.
            cache_dir: where the checks of images, and the splits of large containers, are kept.
            features: precomputed features that stand in for the images.
            train_on: the splits that are joined as "train".
            whole: whether to return all the data as one split named "all" instead.

        Raises:
            UserError: if the data can't be read, could be read in several ways, or has faults that the
                settings don't allow to be left out.
        """
        if path is None:
            require(features is None, "Precomputed features need annotations: give --data.")
            return self._make_scenes(kind, train_on)
        # The cache watches only the files at the path, and these three settings lead to others.
        if features or self.image_dir or self.join:
            return self._load_files(kind, path, cache_dir, features, train_on, whole)

        cache = SplitCache(path, (self, kind.describe_reading(), tuple(train_on), whole), cache_dir)
        splits = cache.read()
        if splits:
            _log_stored_plan(splits)
        else:
            splits = self._load_files(kind, path, cache_dir, features, train_on, whole)
            cache.write(splits)
        return splits

    def _load_files(
        self,
        kind: Kind,
        path: Path,
        cache_dir: Path,
        features: Precomputed | None,
        train_on: Sequence[str],
        whole: bool,
    ) -> dict[str, Split]:
        # 1. Read an `Entry` for each image: its file's name, its items, such as captions, and any split. The
        # plan notes each choice of file and column, is shown to the user, and refuses what is ambiguous.
        annotations = read_annotations(kind.name, path, kind.make_plan(self.reading_settings()))
        record_image_folder(annotations, features)
        record_splitting(annotations, self.held_out)
        log.info(describe_plan(annotations.plan.summarize()))
        annotations.plan.refuse_doubts()

        # 2. Find each name's image file, and decode it once. Refuse what is broken, or leave it out.
        images = self._keep_usable_examples(annotations, kind, path, cache_dir, features, whole)

        # 3. Hold out val and test where the data names none, by a hash of each image's name and the seed.
        # Leave copies of their pictures out of train, and cut each split to `max_images`.
        may_share = self.split_by == "row"
        if not whole:
            complete_splits(annotations, kind, images, self.held_out, self.split_seed)
            if not may_share:
                leave_out_copies(annotations, images)
            limit_splits(annotations, self.max_images, self.split_seed)
        annotations.plan.require_settled()

        # 4. Pack each split into a `Split`, which gives an image's file and its items by their index.
        entries_by_split = gather_splits(annotations, train_on, whole)
        if "val" in train_on and not may_share:
            drop_copies_of_test(entries_by_split, train_on, images)
        splits = {}
        for name, entries in entries_by_split.items():
            files = images.files(self._list_shown_images(entries), self.image_bits)
            splits[name] = Split(_drain(entries), files, annotations)
        return splits

    def _keep_usable_examples(
        self,
        annotations: Annotations,
        kind: Kind,
        path: Path,
        cache_dir: Path,
        features: Precomputed | None,
        whole: bool,
    ) -> LocatedImages:
        """Leaves out or refuses faulty entries, sorts the others by name, and returns their images."""
        plan = annotations.plan
        repeated = repeated_names(annotations.entries)
        require(
            not repeated or self.split_by == "row",
            f"{path}: these images are in more than one split: {join_some(repeated)}. If the data is split "
            "by row on purpose, give --split_by=row.",
        )
        if whole:  # All of it is scored, so it is held to the rules for test.
            annotations.broken = [fault._replace(split="test") for fault in annotations.broken]
            for entry in annotations.entries:
                entry.split = "test"
        named_splits = {entry.split for entry in annotations.entries}
        leave_out_faulty_rows(annotations, kind, self.skipped_splits(), named_splits)
        if kind.with_columns:
            complete_columns(annotations)
        else:
            for entry in annotations.entries:
                entry.columns = ()

        annotations.entries.sort(key=lambda entry: entry.file)
        images = locate_images(list_images(annotations.entries), image_root(plan), features, cache_dir, plan)
        plan.refuse_doubts()
        leave_out_lost_images(
            annotations, images, bool(features), self.max_missing, self.skipped_splits(), named_splits
        )
        require_known_depth(images.checks, self.image_bits, path)
        return images

    def _make_scenes(self, kind: Kind, train_on: Sequence[str]) -> dict[str, Split]:
        annotations = Annotations("scenes", [])
        scenes = {}
        for split, size in zip(SPLITS, self.scenes, strict=True):
            for index in range(size):
                name = f"{split}-{index}"
                scenes[name], items = kind.of_scene(make_scene(split, index))
                annotations.entries.append(Entry(name, name, items, split))
        limit_splits(annotations, self.max_images, self.split_seed)
        splits = {}
        for split, entries in gather_splits(annotations, train_on, whole=False).items():
            images = SceneImages([scenes[name] for name in self._list_shown_images(entries)])
            splits[split] = Split(entries, images, annotations)
        return splits

    def reading_settings(self) -> ReadingSettings:
        """Returns only the settings that the readers need."""
        values = {field.name: getattr(self, field.name) for field in fields(ReadingSettings)}
        return ReadingSettings(**values)

    def skipped_splits(self) -> list[str]:
        """Returns the splits from which what is broken may be left out."""
        if isinstance(self.skip_broken, bool):
            return ["train"] if self.skip_broken else []
        return list(self.skip_broken)

    def open_images(self, paths: Iterable[str], cache_dir: Path) -> ImageFiles:
        """Returns the images of a prediction, which are read as the data's own were.

        Args:
            paths: their files.
            cache_dir: where their checks are kept.
        """
        images = ImageFiles(paths, bits=self.image_bits)
        require_known_depth(images.checks(cache_dir), self.image_bits, "this prediction")
        return images

    def shown_images(self, names: list[str]) -> list[str]:
        """Returns the image to show for each of a split's `names`: that one, unless `shuffle_images`."""
        if self.shuffle_images:
            return [names[index] for index in np.random.default_rng(self.split_seed).permutation(len(names))]
        return names

    def _list_shown_images(self, entries: list[Entry]) -> list[str]:
        return self.shown_images([image.file for entry in entries for image in entry.image_entries()])


def _log_stored_plan(splits: dict[str, Split]) -> None:
    summary = next(iter(splits.values())).plan
    assert summary is not None
    log.info(describe_plan(summary))
    for warning in summary["warnings"]:
        log.warning(warning)


def _drain(entries: list[Entry]) -> Iterator[Entry]:
    """Yields the entries and empties their list, so that packing them needs little more memory."""
    entries.reverse()
    while entries:
        yield entries.pop()
