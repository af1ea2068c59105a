"""What the tasks on images share: the splits, their examples as tensors, and their digests."""

import hashlib
import logging
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import Params, Tree
from purestep.data.dataset import Data
from purestep.data.formats.conversation_entries import digest_in_name
from purestep.data.formats.entries import SPLITS, Annotations, Entry
from purestep.data.image_lookup import locate
from purestep.data.images.augmentation import mirror_boxes, mirror_item
from purestep.data.images.decoding import FULL_SIZE
from purestep.data.images.loading import ImageFiles, Images
from purestep.data.images.regions import REGION_SUFFIXES, Precomputed, read_regions
from purestep.data.images.screening import screened
from purestep.data.kinds import Kind
from purestep.data.order import Visit
from purestep.data.packed_split import Split
from purestep.data.scenes.scenes import SceneImages
from purestep.models.backbones import ImageEncoder
from purestep.tasks.common.vision import Inputs, Reader, Vision, padded_arrays, region_files
from purestep.tasks.interface import Query, Setup, Sources, Stage, Task, Training
from purestep.utils.errors import UserError, require, some

log = logging.getLogger("purestep")

# For an image's index: its boxes [R, 4], and perhaps the detector's probabilities [R, C].
Detector = Callable[[int], tuple[np.ndarray | None, np.ndarray | None]]

_USUAL_FLIP = 0.5


@dataclass(frozen=True)
class Examples:
    """A split's images or, `per_item`, their items. An example's content is all items, or the one.

    A `second` reader's inputs get "second_" before their names. A `detector` adds `rois` [B, R, 4], and
    perhaps `rois_visible` and `classes`. In training, precomputed `boxes` are mirrored with the probability
    `flip_regions`.
    """

    split: Split
    vision: Vision
    reader: Reader
    per_item: bool
    second: Reader | None
    detector: Detector | None
    stage: Stage  # It says how far to pad the boxes.
    flip_regions: float = 0.0

    def __len__(self) -> int:
        return self.split.item_count() if self.per_item else len(self.split)

    def image(self, example: int) -> int:
        return self.split.image_of(example) if self.per_item else example

    def content(self, example: int) -> Any:
        return self.split.item(example) if self.per_item else self.split.items(example)

    def picture(self, example: int) -> np.ndarray | None:
        return self.vision.picture(self.split.images, self.image(example))

    def plain(self, examples: Sequence[int]) -> Inputs:
        images = [self.image(example) for example in examples]
        return self.reader.plain(images) | self._further(images, [False] * len(images))

    def drawn(self, visits: Sequence[Visit]) -> tuple[Inputs, list[Any]]:
        """Training inputs with their `example`, and the contents, mirrored wherever the image is."""
        return self.drawn_with_flips(visits)[:2]

    def drawn_with_flips(self, visits: Sequence[Visit]) -> tuple[Inputs, list[Any], list[bool]]:
        images = [self.image(visit.example) for visit in visits]
        inputs, mirrored = self.reader.for_training(
            [Visit(image, visit.rng) for image, visit in zip(images, visits, strict=True)]
        )
        # Without boxes nothing would show the flip, and the mirrored text would be false.
        if self.flip_regions and "boxes" in inputs:
            mirrored = [visit.rng.random() < self.flip_regions for visit in visits]
            inputs["boxes"] = _mirrored_regions(inputs, mirrored)
        contents = [self.content(visit.example) for visit in visits]
        inputs |= self._further(images, mirrored) | {"example": torch.tensor([v.example for v in visits])}
        contents = [mirror_item(x) if flip else x for x, flip in zip(contents, mirrored, strict=True)]
        return inputs, contents, mirrored

    def _further(self, images: list[int], mirrored: list[bool]) -> Inputs:
        inputs = {f"second_{name}": x for name, x in self.second.plain(images).items()} if self.second else {}
        if self.detector:
            boxes, classes = zip(*map(self.detector, images), strict=True)
            require(all(each is not None for each in boxes), "The files in Vision.boxes hold no boxes.")
            columns = {
                "rois": [mirror_boxes(x) if flip else x for x, flip in zip(boxes, mirrored, strict=True)]
            }
            columns |= {"classes": list(classes)} if all(each is not None for each in classes) else {}
            inputs |= {
                name.replace("visible", "rois_visible"): x
                for name, x in padded_arrays(columns, self.stage).items()
            }
        return inputs


def _mirrored_regions(inputs: Inputs, mirrored: list[bool]) -> torch.Tensor:
    """The `boxes` [B, R, 4], mirrored in those rows. Padding stays 0."""
    boxes = inputs["boxes"]
    chosen = torch.tensor(mirrored)[:, None] & inputs.get("visible", True)
    return torch.where(chosen[..., None], torch.from_numpy(mirror_boxes(boxes.numpy())), boxes)


@dataclass(frozen=True)
class Splits:
    """The data's splits, each read once, and their digests."""

    setup: Setup
    kind: Kind
    data: Data

    def _split(self, name: str, features: Precomputed | None) -> Split | None:
        setup, whole = self.setup, name == "all"
        require(setup.data or not whole, "The split 'all' needs --data.")
        train_on = tuple(setup.stage.train_on)
        how = (self.kind, setup.data, setup.cache_dir, features, train_on, whole)
        split = setup.memoize((self.data, how), lambda: self.data.load(*how)).get(name)
        if split and split.plan and split.plan not in setup.readings:
            setup.readings.append(split.plan)
        return split

    def split(self, name: str) -> Split | None:
        return self._split(name, None)

    def train(self) -> Split:
        split = self.split("train")
        if split is None:
            sizes = some([f"{len(s)} in {name}" for name in ("val", "test") if (s := self.split(name))])
            where = self.setup.data or "the scenes"
            raise UserError(f"The train split of {where} is empty. The others hold: {sizes or 'none'}.")
        return split

    def _parts(self, name: str, split: Split) -> dict[str, Images]:
        return {"image": split.images}

    def sources(self) -> Sources:
        if "train" in self.setup.source_splits:
            self.train()
        sources: dict[str, dict[str, str]] = {}
        for name in self.setup.source_splits:
            if split := self.split(name):
                digests = {}
                for part, images in self._parts(name, split).items():
                    digests[part] = images.digests(self.setup.cache_dir)
                    self.setup.file_watch.add(images, digests[part])
                for index, image in enumerate(split.image_names):
                    sources[f"{name}/{image}"] = {part: own[index] for part, own in digests.items()}
                for index, entry in enumerate(split.names):
                    sources.setdefault(f"{name}/{entry}", {}).update(self._digest_texts(split, index))
        return sources

    def entry_digests(self, name: str) -> list[list[str]] | None:
        """Returns `Task.example_digests` for each entry of a split. None if splits may share pictures."""
        split = self.split(name)
        if split is None:
            return []
        if self.data.split_by == "row" and len(split.images):
            return None
        # A parent's task may have given only the digests of its files.
        files = split.images.digests(self.setup.cache_dir)
        pictures = split.images.picture_digests(self.setup.cache_dir)
        return [
            [x for image in split.image_indices(index) for x in (files[image], pictures[image])]
            or [digest_in_name(split.names[index])]
            for index in range(len(split))
        ]

    def _digest_texts(self, split: Split, index: int) -> dict[str, str]:
        items = split.items(index)
        for item in items:
            if isinstance(item, dict):
                item.pop("row", None)  # To move a row changes nothing.
        columns = {
            name: x for name, x in split.image_columns(index).items() if name not in split.used_columns
        }
        digests = {"other columns": text_digest(columns)} if columns else {}
        return digests | {self.kind.name: text_digest(items)}


@dataclass(frozen=True)
class Dataset(Splits):
    """`second` is another view of the same images. `scene_boxes` gives the scenes a perfect detector.

    `flip_regions` is for a model that `reads_boxes` of precomputed regions. See `Examples`. With None, it
    depends on the data, as an unset `Augmentation.flip` does.
    """

    vision: Vision
    per_item: bool = False
    second: Vision | None = None
    scene_boxes: bool = False
    flip_regions: float | None = 0.0
    reads_boxes: bool = False

    def split(self, name: str) -> Split | None:
        return self._split(name, self.vision.precomputed())

    def flips(self) -> bool:
        """Returns whether training mirrors some examples."""
        vision, flip_regions = self._with_flips(self.train())
        return bool(flip_regions or (vision.augmentation and vision.augmentation.flip))

    def _with_flips(self, split: Split) -> tuple[Vision, float]:
        """Returns `vision` and `flip_regions`, with the data's default for a probability that is unset."""
        default = _USUAL_FLIP if _is_known_to_mirror(split, self.vision.flip_names) else 0.0
        flip_regions = default if self.flip_regions is None else self.flip_regions
        return self.vision.with_default_flip(default), flip_regions

    def _parts(self, name: str, split: Split) -> dict[str, Images]:
        """The files of each image: its own, those of a second view, and those of its boxes."""
        wanted = {"second view": self.second.precomputed()} if self.second else {}
        wanted |= {"boxes": self.vision.boxes} if self.vision.boxes else {}
        parts = {"image": split.images}
        for part, features in wanted.items():
            parts[part] = self._further_files(split, features, part)
        return parts

    def _further_files(self, split: Split, features: Precomputed | None, part: str) -> Images:
        """Returns each image's file among the `features`. Their content mustn't choose other splits."""
        if features == self.vision.precomputed():
            return split.images
        setup = self.setup
        require(setup.data, "Precomputed features need annotations: give --data.")
        data = replace(self.data, skip_broken=SPLITS, shuffle_images=False)
        how = (self.kind._replace(is_scored=False), setup.data, setup.cache_dir, features)
        whole = setup.memoize((data, how), lambda: data.load(*how, whole=True))["all"]
        assert isinstance(whole.images, ImageFiles)
        indices = {name: index for index, name in enumerate(whole.names)}
        lacking = [name for name in split.names if name not in indices]
        require(not lacking, f"Each image needs its {part}. That fails for {some(lacking)}.")
        return whole.images.select([indices[name] for name in self.data.shown_images(list(split.names))])

    def backbone(self) -> tuple[ImageEncoder | None, int]:
        return self.vision.build(self.setup, lambda: self.train().images)

    def second_backbone(self) -> tuple[ImageEncoder | None, int]:
        assert self.second is not None
        return self.second.build(self.setup, lambda: self._parts("train", self.train())["second view"])

    def detector_classes(self) -> int | None:
        """How many there are, if the regions come with boxes and classes. It reads one image's."""
        images = self._parts("train", self.train()).get("boxes", self.train().images)
        if isinstance(images, SceneImages):
            return images.detections(0)[1].shape[1]
        if not (self.vision.boxes or self.vision.precomputed()):
            return None
        _, boxes, classes = read_regions(region_files(images)[0])
        return None if boxes is None or classes is None else classes.shape[1]

    def examples(self, name: str) -> Examples | None:
        split = self.split(name)
        if split is None:
            return None
        stage = self.setup.stage
        settings = (stage.train_on, stage.pad_to_multiple, stage.cache_batch_size)
        what = (replace(self, setup=None), settings, name)  # type: ignore[arg-type]
        return self.setup.memoize(what, lambda: self._examples(split, self._parts(name, split), name))

    def training_examples(self) -> Examples:
        self.train()
        examples = self.examples("train")
        assert examples is not None
        return examples

    def new_examples(self, query: Query, items: list[Any]) -> Examples:
        """The images of a `predict`, each with all `items`."""
        images = self.data.open_images(self.vision.new_inputs(query.paths).paths, self.setup.cache_dir)
        entries = [Entry(path, path, items) for path in images.paths]
        parts: dict[str, Images] = {"image": images}
        by_stem = [Entry(Path(path).stem, path, [], regions=Path(path).stem) for path in images.paths]
        second = self.second and self.second.precomputed()
        for part, features in (("second view", second), ("boxes", self.vision.boxes)):
            if features:
                found = locate(by_stem, query.root or query.paths[0].parent, features, self.setup.cache_dir)
                lacking = [entry.file for entry in entries if not found.has(entry.file)]
                require(not lacking, f"{found.root} holds no {part} for {some(lacking)}.")
                parts[part] = found.files(entry.file for entry in entries)
        return self._examples(Split(entries, images, Annotations("files", [])), parts, "image")

    def _examples(self, split: Split, parts: dict[str, Images], title: str) -> Examples:
        detector: Detector | None = None
        if self.vision.boxes:
            detector = partial(_read_detections, self.vision.boxes, parts["boxes"], split.images)
        elif self.scene_boxes and isinstance(split.images, SceneImages):
            detector = split.images.detections
        vision, flip_regions = self._with_flips(split)
        if title == "train" and vision.flip_names and not self.flips():
            log.info("No example is flipped. By default only the data set that the recipe is for would be.")
        reader = vision.reader(self.setup, split.images, title, self.reads_boxes)
        seen = parts.get("second view", split.images)
        second = self.second.reader(self.setup, seen, title) if self.second else None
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


def class_names(splits: Iterable[Split]) -> list[str]:
    """Those that the files declare, or else those in use, sorted."""
    splits = list(splits)
    names = splits[0].declared_classes or sorted({name for split in splits for name, _ in split.all_items()})
    require(len(names) > 1, f"Classification needs two classes or more, but the data has {names or 'none'}.")
    return names


def text_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class ImageTask(Task):
    @abstractmethod
    def dataset(self, setup: Setup) -> Dataset: ...

    def examples(self, setup: Setup) -> int:
        dataset = self.dataset(setup)
        return dataset.train().item_count() if dataset.per_item else len(dataset.train())

    def sources(self, setup: Setup) -> Sources:
        return self.dataset(setup).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        dataset = self.dataset(setup)
        digests, examples = dataset.entry_digests(split), dataset.split(split)
        if not (digests and examples and dataset.per_item):
            return digests
        return [digests[index] for index in range(len(examples)) for _ in examples.item_indices(index)]

    def readable_inputs(self, setup: Setup, paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        if self.example_query and self.dataset(setup).vision.precomputed():
            return screened(paths, REGION_SUFFIXES, setup.cache_dir)
        return super().readable_inputs(setup, paths)

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        return self.dataset(setup).vision.export_files(setup, weights)

    def usual_training(
        self,
        setup: Setup,
        model: torch.nn.Module,
        batch: Callable[[int, int], Tree],
        train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]],
    ) -> Training:
        examples = self.dataset(setup).training_examples()
        return Training(
            lambda: setup.init_state(model),
            batch,
            train_step,
            lambda example: f"train/{examples.split.names[examples.image(example)]}",
        )
