"""Joins a task's splits with its image encoder's settings, and so gives the `Examples` of each split."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from purestep.data.formats.entries import Annotations, Entry
from purestep.data.image_lookup import locate_images
from purestep.data.images.decoding import FULL_SIZE
from purestep.data.images.image_files import ImageFiles, Images
from purestep.data.images.regions import Precomputed, read_regions
from purestep.data.packed_split import Split
from purestep.data.scenes.scenes import SceneImages
from purestep.data.tables.reading_settings import SPLITS
from purestep.models.backbones import ImageEncoder
from purestep.tasks.common.image_examples import Detector, Examples
from purestep.tasks.common.image_inputs import region_files
from purestep.tasks.common.task_splits import TaskSplits
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Query
from purestep.utils.errors import join_some, require

log = logging.getLogger("purestep")

_USUAL_FLIP = 0.5


@dataclass(frozen=True)
class Dataset(TaskSplits):
    """The data of a task on images.

    Attributes:
        vision: the image encoder and its preprocessing.
        per_item: whether each item, such as a question, is an example. Otherwise each image is one.
        second: another view of the same images.
        scene_boxes: whether the built-in scenes get a perfect detector.
        flip_regions: the probability that training mirrors the boxes of precomputed regions. With None it
            depends on the data, as an unset `Augmentation.flip` does.
        reads_boxes: whether the model reads the boxes of precomputed regions.
    """

    vision: Vision
    per_item: bool = False
    second: Vision | None = None
    scene_boxes: bool = False
    flip_regions: float | None = 0.0
    reads_boxes: bool = False

    def split(self, name: str) -> Split | None:
        return self._load_split(name, self.vision.precomputed_features())

    def examples(self, name: str) -> Examples | None:
        """Returns the examples of the split with this `name`, or None if it is empty."""
        split = self.split(name)
        if split is None:
            return None
        stage = self.setup.stage
        stage_settings = (stage.train_on, stage.pad_to_multiple, stage.cache_batch_size)
        key = (replace(self, setup=None), stage_settings, name)  # type: ignore[arg-type]
        return self.setup.memoize(
            key, lambda: self._make_examples(split, self._find_files_by_part(split), name)
        )

    def training_examples(self) -> Examples:
        """Returns the examples of the split "train". Raises a `UserError` if it is empty."""
        self.train_split()
        examples = self.examples("train")
        assert examples is not None
        return examples

    def new_examples(self, query: Query, items: list[Any]) -> Examples:
        """Returns an example for each image of a prediction's `query`, each with all of the `items`."""
        images = self.data.open_images(self.vision.find_inputs(query.paths).paths, self.setup.cache_dir)
        entries = [Entry(path, path, items) for path in images.paths]
        by_stem = [Entry(Path(path).stem, path, [], regions=Path(path).stem) for path in images.paths]
        files_by_part: dict[str, Images] = {"image": images}
        for part, features in self._list_further_parts().items():
            if features:
                located = locate_images(
                    by_stem, query.root or query.paths[0].parent, features, self.setup.cache_dir
                )
                lacking = [entry.file for entry in entries if not located.has(entry.file)]
                require(not lacking, f"{located.root} holds no {part} for {join_some(lacking)}.")
                files_by_part[part] = located.files(entry.file for entry in entries)
        return self._make_examples(Split(entries, images, Annotations("files", [])), files_by_part, "image")

    def backbone(self) -> tuple[ImageEncoder | None, int]:
        """Builds the image encoder. Returns it, or None for precomputed features, and its features' width."""
        return self.vision.build(self.setup, lambda: self.train_split().images)

    def second_backbone(self) -> tuple[ImageEncoder | None, int]:
        """Builds the encoder of the second view, as `backbone` does that of the first."""
        assert self.second is not None
        return self.second.build(
            self.setup, lambda: self._find_files_by_part(self.train_split())["second view"]
        )

    def detector_classes(self) -> int | None:
        """Returns how many classes the detector tells apart, or None if the regions lack boxes or classes."""
        train = self.train_split()
        images = self._find_files_by_part(train).get("boxes", train.images)
        if isinstance(images, SceneImages):
            return images.detections(0)[1].shape[1]
        if not (self.vision.boxes or self.vision.precomputed_features()):
            return None
        _, boxes, classes = read_regions(region_files(images)[0])
        return None if boxes is None or classes is None else classes.shape[1]

    def flips(self) -> bool:
        """Returns whether training mirrors some examples."""
        vision, flip_regions = self._fill_in_flips(self.train_split())
        return bool(flip_regions or (vision.augmentation and vision.augmentation.flip))

    def _fill_in_flips(self, split: Split) -> tuple[Vision, float]:
        """Returns `vision` and `flip_regions`, with the data's default for a probability that is unset."""
        default = _USUAL_FLIP if _is_known_to_mirror(split, self.vision.flip_names) else 0.0
        flip_regions = default if self.flip_regions is None else self.flip_regions
        return self.vision.with_default_flip(default), flip_regions

    def _list_further_parts(self) -> dict[str, Precomputed | None]:
        """Returns what each example reads besides its image. None stands for the image files themselves."""
        parts = {}
        if self.second:
            parts["second view"] = self.second.precomputed_features()
        if self.vision.boxes:
            parts["boxes"] = self.vision.boxes
        return parts

    def _find_files_by_part(self, split: Split) -> dict[str, Images]:
        files_by_part = {"image": split.images}
        for part, features in self._list_further_parts().items():
            files_by_part[part] = self._find_further_files(split, features, part)
        return files_by_part

    def _find_further_files(self, split: Split, features: Precomputed | None, part: str) -> Images:
        """Returns the file among the `features` for each of the split's images."""
        if features == self.vision.precomputed_features():
            return split.images
        setup = self.setup
        require(setup.data, "Precomputed features need annotations: give --data.")
        # The data is read whole, since these files' content could lead to other splits than the images'.
        data = replace(self.data, skip_broken=SPLITS, shuffle_images=False)
        arguments = (self.kind._replace(is_scored=False), setup.data, setup.cache_dir, features)
        whole = setup.memoize((data, arguments), lambda: data.load(*arguments, whole=True))["all"]
        assert isinstance(whole.images, ImageFiles)
        indices = {name: index for index, name in enumerate(whole.names)}
        lacking = [name for name in split.names if name not in indices]
        require(not lacking, f"Each image needs its {part}. That fails for {join_some(lacking)}.")
        return whole.images.select([indices[name] for name in self.data.shown_images(list(split.names))])

    def _make_examples(self, split: Split, files_by_part: dict[str, Images], title: str) -> Examples:
        detector: Detector | None = None
        if self.vision.boxes:
            detector = partial(_read_detections, self.vision.boxes, files_by_part["boxes"], split.images)
        elif self.scene_boxes and isinstance(split.images, SceneImages):
            detector = split.images.detections
        vision, flip_regions = self._fill_in_flips(split)
        if title == "train" and vision.flip_names and not self.flips():
            log.info("No example is flipped. By default only the data set that the recipe is for would be.")
        reader = vision.build_reader(self.setup, split.images, title, self.reads_boxes)
        second = None
        if self.second:
            second = self.second.build_reader(
                self.setup, files_by_part.get("second view", split.images), title
            )
        return Examples(
            split, vision, reader, self.per_item, second, detector, self.setup.stage, flip_regions
        )


def _read_detections(
    boxes: Precomputed, files: Images, images: Images, index: int
) -> tuple[np.ndarray | None, np.ndarray | None]:
    file = region_files(files)[index]
    return read_regions(file, boxes.image_size, lambda: images.open(index, FULL_SIZE).size)[1:]


def _is_known_to_mirror(split: Split, flip_names: str | None) -> bool:
    """Returns whether the split is of the built-in scenes, or of the data set that `flip_names` describes."""
    if isinstance(split.images, SceneImages):
        return True
    if flip_names is None:
        return False
    matches = re.compile(flip_names).fullmatch
    annotation_files = split.plan["files"] if split.plan else []
    return any(map(matches, annotation_files)) or all(map(matches, split.image_names))


def list_class_names(splits: Iterable[Split]) -> list[str]:
    """Returns the classes that the files declare, or else those that the `splits` use, sorted."""
    splits = list(splits)
    names = splits[0].declared_classes
    if not names:
        names = sorted({name for split in splits for name, _ in split.all_items()})
    require(len(names) > 1, f"Classification needs two classes or more, but the data has {names or 'none'}.")
    return names
