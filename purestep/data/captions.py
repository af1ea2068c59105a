"""A caption data set: its splits, and each image with its captions."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from purestep.core.errors import require, require_whole, some
from purestep.data import scenes
from purestep.data.caption_formats import Entry, read_captions
from purestep.data.images import FEATURE_SUFFIXES, IMAGE_SUFFIXES, Finder, ImageFiles, Images
from purestep.data.strings import Strings

log = logging.getLogger("purestep")

SPLITS = ("train", "val", "test")
_MOST_HELD_OUT = 5000


class CaptionSplit:
    """Images in the order of their names, so that the order of an annotation file's rows doesn't matter."""

    def __init__(self, entries: Sequence[Entry], images: Images) -> None:
        self.images = images
        self.names = Strings(entry.file for entry in entries)
        self.all_captions = Strings(caption for entry in entries for caption in entry.captions)
        self._ids = Strings(json.dumps(entry.id) for entry in entries)
        self._starts = np.cumsum([0, *(len(entry.captions) for entry in entries)])

    def __len__(self) -> int:
        return len(self.names)

    def id(self, index: int) -> int | str:
        return json.loads(self._ids[index])

    def captions(self, index: int) -> list[str]:
        return [self.all_captions[place] for place in range(self._starts[index], self._starts[index + 1])]

    def most_captions(self) -> int:
        return int(np.diff(self._starts).max())


@dataclass(frozen=True)
class CaptionData:
    """How the data is read.

    `image_dir` says where the images lie, if not in or below the annotations' folder.
    `held_out` is the share of images for each of val and test where the data names no such split.
    Up to `max_missing` of the images may be absent: they are listed and left out.
    `scenes` gives the sizes of the built-in train, val and test splits.
    """

    image_dir: str | None = None
    held_out: float = 0.1
    split_seed: int = 0
    max_missing: float = 0.01
    scenes: tuple[int, int, int] = (8000, 500, 500)

    HARMLESS = ("image_dir",)  # A run may change it when it resumes: digests guard the content.

    def __post_init__(self) -> None:
        require(0 < self.held_out < 0.5, "CaptionData.held_out must be above 0 and below 0.5.")
        require(len(self.scenes) == 3, "CaptionData.scenes must give three sizes: train, val and test.")
        for size in self.scenes:
            require_whole("Each of CaptionData.scenes", size, minimum=0)

    def load(
        self, path: Path | None, feature_dir: Path | None = None, whole: bool = False
    ) -> dict[str, CaptionSplit]:
        """The splits that aren't empty, or the `whole` as one named "all".

        With `feature_dir`, its files stand in for the images.
        """
        if path is None:
            require(feature_dir is None, "Precomputed features need captions: give --data.")
            return {name: _scene_split(name, n) for name, n in zip(SPLITS, self.scenes, strict=True) if n}
        entries = sorted(_with_text(read_captions(path), path), key=lambda entry: entry.file)
        repeated = [file for file, count in Counter(entry.file for entry in entries).items() if count > 1]
        require(not repeated, f"{path}: these images are in more than one split: {some(repeated)}.")
        files = self._locate(entries, path, feature_dir)
        entries = [entry for entry in entries if entry.file in files]
        self._complete_splits(entries, path)
        by_split = {name: [entry for entry in entries if entry.split == name] for name in SPLITS}
        if whole:
            by_split = {"all": entries}
        return {
            name: CaptionSplit(members, ImageFiles(files[entry.file] for entry in members))
            for name, members in by_split.items()
            if members
        }

    def _locate(self, entries: list[Entry], path: Path, feature_dir: Path | None) -> dict[str, str]:
        root = path if path.is_dir() else path.parent
        if root.name.lower() == "annotations" or root.name.lower().endswith("_text"):
            root = root.parent
        root = feature_dir or Path(self.image_dir or root).expanduser()
        require(root.is_dir(), f"The folder {root} doesn't exist.")
        finder = Finder(root, FEATURE_SUFFIXES if feature_dir else IMAGE_SUFFIXES)
        found = {entry.file: finder.find(entry.file) for entry in entries}
        if feature_dir:  # Features are often named by the image's id.
            found |= {entry.file: finder.find(str(entry.id)) for entry in entries if not found[entry.file]}
        owners: dict[str | None, str] = {}
        for name, file in found.items():
            owner = owners.setdefault(file, name)
            require(
                not file or owner == name, f"{path}: {owner} and {name} both lead to {file}. Is one missing?"
            )
        missing = [name for name, file in found.items() if file is None]
        problem = (
            f"{len(missing)} of the {len(entries)} images in {path} have no file below {root}: "
            f"{some(missing)}."
        )
        require(
            len(missing) <= self.max_missing * len(entries),
            f"{problem} Bind CaptionData.image_dir to their folder, or raise CaptionData.max_missing.",
        )
        if missing:
            log.warning(f"{problem} They are left out.")
        return {name: file for name, file in found.items() if file is not None}

    def _complete_splits(self, entries: list[Entry], path: Path) -> None:
        """Holds out val images if the data names none, and test images too if it names no split at all."""
        named = {entry.split for entry in entries}
        unnamed = [entry.file for entry in entries if entry.split is None]
        require(len(named) == 1 or not unnamed, f"{path} gives most images a split, but not {some(unnamed)}.")
        if "val" in named:
            return
        pool = [entry for entry in entries if entry.split != "test"]
        pool.sort(
            key=lambda entry: hashlib.sha256(f"{self.split_seed} {Path(entry.file).stem}".encode()).digest()
        )
        count = min(max(1, round(self.held_out * len(pool))), _MOST_HELD_OUT)
        labels = ["val"] * count + ["test"] * (count if unnamed else 0)
        for place, entry in enumerate(pool):
            entry.split = labels[place] if place < len(labels) else "train"


def _with_text(entries: list[Entry], path: Path) -> list[Entry]:
    blank = [entry.file for entry in entries if not all(entry.captions)]
    if blank:
        log.warning(f"{path}: blank captions are left out, for {some(blank)}.")
        for entry in entries:
            entry.captions = [caption for caption in entry.captions if caption]
    return [entry for entry in entries if entry.captions]


def _scene_split(name: str, size: int) -> CaptionSplit:
    made = [scenes.make_scene(name, index) for index in range(size)]
    entries = [Entry(f"{name}-{i}", f"{name}-{i}", scenes.describe(scene)) for i, scene in enumerate(made)]
    return CaptionSplit(entries, scenes.SceneImages(made))
