"""Turns a split's examples into the tensors of a batch.

An `Examples` wraps one `Split`, a list of images with their captions or other items. `Data.load` makes that
from the path in `--data`: to see how, go on in `purestep/data/dataset.py`.

Its `reader` gives the images in one of three ways, which `Vision.build_reader` has chosen:

- As `pixels`. The file is decoded to upright RGB, and cropped and resized to `Vision.image_size`: in the
  centre, or in training by `Vision.augmentation`, with a random crop, flip and change of colour. The pixels
  stay uint8, and the model normalises them.
- As `features`, with `Vision.cache_features`. The frozen backbone has computed them once, from centre crops.
- As `features` from the user's own files, if the backbone is `Precomputed`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from purestep.data.images.augmentation import mirror_boxes, mirror_item
from purestep.data.order import Visit
from purestep.data.packed_split import Split
from purestep.tasks.common.image_inputs import ImageReader, Inputs, pad_arrays
from purestep.tasks.common.vision import Vision
from purestep.tasks.interface import Stage
from purestep.utils.errors import require

# Gives for an image's index its boxes [R, 4], and perhaps the detector's probabilities of the classes [R, C].
Detector = Callable[[int], tuple[np.ndarray | None, np.ndarray | None]]


@dataclass(frozen=True)
class Examples:
    """The examples of one split, by index.

    Attributes:
        split: the images and their items, such as captions.
        vision: the image encoder's settings.
        reader: turns images into the encoder's inputs, such as `pixels`, uint8 [B, S, S, 3].
        per_item: whether each item is an example. Otherwise each image is one, with all its items.
        second: reads a second view of the images. The names of its inputs start with "second_".
        detector: adds the inputs `rois` [B, R, 4], and perhaps `rois_visible` [B, R] and `classes` [B, R, C].
        stage: says how far to pad the detector's boxes.
        flip_regions: the probability that training mirrors an example's precomputed `boxes`.
    """

    split: Split
    vision: Vision
    reader: ImageReader
    per_item: bool
    second: ImageReader | None
    detector: Detector | None
    stage: Stage
    flip_regions: float = 0.0

    def __len__(self) -> int:
        return self.split.item_count() if self.per_item else len(self.split)

    def image(self, example: int) -> int:
        """Returns the index in the split of an `example`'s image."""
        return self.split.image_of(example) if self.per_item else example

    def content(self, example: int) -> Any:
        """Returns an `example`'s item if the examples are `per_item`, and otherwise the list of its items."""
        return self.split.item(example) if self.per_item else self.split.items(example)

    def picture(self, example: int) -> np.ndarray | None:
        """Returns an `example`'s pixels for people to look at, or None if it only has features."""
        return self.vision.picture(self.split.images, self.image(example))

    def load_inputs(self, examples: Sequence[int]) -> Inputs:
        """Returns the model's inputs for these `examples`, without augmentation."""
        images = [self.image(example) for example in examples]
        return self.reader.read_plain(images) | self._load_further_inputs(images, [False] * len(images))

    def load_training_inputs(self, visits: Sequence[Visit]) -> tuple[Inputs, list[Any]]:
        """Returns augmented inputs for training, and each example's `content`.

        Args:
            visits: each example's index, with the generator for its augmentation.

        Returns:
            The inputs, which include the indices as `example`, int64 [B], and the contents. Where an image is
            mirrored, so is its content: "left" becomes "right".
        """
        inputs, contents, _ = self.load_training_inputs_and_flips(visits)
        return inputs, contents

    def load_training_inputs_and_flips(self, visits: Sequence[Visit]) -> tuple[Inputs, list[Any], list[bool]]:
        """Returns what `load_training_inputs` does for the `visits`, and whether each example is mirrored."""
        images = [self.image(visit.example) for visit in visits]
        image_visits = [Visit(image, visit.rng) for image, visit in zip(images, visits, strict=True)]
        inputs, flips = self.reader.read_for_training(image_visits)
        # Without boxes nothing would show the flip, and the mirrored text would be false.
        if self.flip_regions and "boxes" in inputs:
            flips = [visit.rng.random() < self.flip_regions for visit in visits]
            inputs["boxes"] = _mirror_regions(inputs, flips)
        inputs |= self._load_further_inputs(images, flips)
        inputs["example"] = torch.tensor([visit.example for visit in visits])

        contents = []
        for visit, is_flipped in zip(visits, flips, strict=True):
            content = self.content(visit.example)
            contents.append(mirror_item(content) if is_flipped else content)
        return inputs, contents, flips

    def _load_further_inputs(self, images: list[int], flips: list[bool]) -> Inputs:
        """Returns the inputs from the second view and from the detector, if there are such."""
        inputs = {}
        if self.second:
            inputs = {f"second_{name}": tensor for name, tensor in self.second.read_plain(images).items()}
        if self.detector:
            inputs |= _load_detections(self.detector, images, flips, self.stage)
        return inputs


def _load_detections(detector: Detector, images: list[int], flips: list[bool], stage: Stage) -> Inputs:
    all_boxes, all_classes = zip(*map(detector, images), strict=True)
    require(all(boxes is not None for boxes in all_boxes), "The files in Vision.boxes hold no boxes.")
    rois = [mirror_boxes(boxes) if flip else boxes for boxes, flip in zip(all_boxes, flips, strict=True)]
    arrays = {"rois": rois}
    if all(classes is not None for classes in all_classes):
        arrays["classes"] = list(all_classes)
    inputs = pad_arrays(arrays, stage)
    if "visible" in inputs:
        inputs["rois_visible"] = inputs.pop("visible")
    return inputs


def _mirror_regions(inputs: Inputs, flips: list[bool]) -> torch.Tensor:
    """Returns the inputs' `boxes` [B, R, 4], mirrored for the examples that flip. Padding stays 0."""
    boxes = inputs["boxes"]
    is_mirrored = torch.tensor(flips)[:, None] & inputs.get("visible", True)
    return torch.where(is_mirrored[..., None], torch.from_numpy(mirror_boxes(boxes.numpy())), boxes)
