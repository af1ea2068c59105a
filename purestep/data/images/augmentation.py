"""Turns an image into square pixels, at random for training and by a centre crop for evaluation.

It uses Pillow and explicit generators, so the result doesn't depend on threads or workers.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from purestep.data.images.loading import Images
from purestep.utils.errors import require

_SIDES = re.compile(r"\b(left|right)(?=(?:most)?\b)", re.IGNORECASE)
_WIDEST = 4 / 3


def mirror_text(text: str) -> str:
    """Exchanges the words "left" and "right". "bright" stays."""

    def opposite(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    return _SIDES.sub(opposite, text)


def mirror_item(item: Any) -> Any:
    """A caption, or an item with its texts and its "boxes", for the mirrored image."""
    if isinstance(item, str):
        return mirror_text(item)
    if isinstance(item, list):
        return [mirror_item(part) for part in item]
    if isinstance(item, dict):
        return {
            name: mirror_boxes(np.array(value)).tolist() if name == "boxes" else mirror_item(value)
            for name, value in item.items()
        }
    return item


def mirror_boxes(boxes: np.ndarray) -> np.ndarray:
    """[..., 4], in fractions of the sides."""
    return np.stack([1 - boxes[..., 2], boxes[..., 1], 1 - boxes[..., 0], boxes[..., 3]], -1)


def centre_crop(images: Images, index: int, size: int, crop: float | None = 1.0) -> np.ndarray:
    """uint8 [size, size, 3]. See `Vision.crop`."""
    image = images.open(index, math.ceil(size / (crop or 1)))
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, _centre(image, crop)))


def _centre(image: Image.Image, crop: float | None) -> tuple[float, float, float, float]:
    if crop is None:
        return 0, 0, image.width, image.height
    side = min(image.size) * crop
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return left, top, left + side, top + side


@dataclass(frozen=True)
class Augmentation:
    """VirTex's pipeline: a random resized crop, a flip, and colour jitter.

    `min_area` is the smallest fraction of the image that a crop covers; 1 turns cropping off.
    `flip` and `jitter` are probabilities. `strength` bounds brightness, contrast and saturation.
    A flip may make a label or a text false. So unset, `flip` is 0.5 for the built-in scenes and for the data
    that `Vision.flip_names` matches, and otherwise 0.
    """

    min_area: float = 0.2
    flip: float | None = None
    jitter: float = 0.8
    strength: float = 0.4
    hue: float = 0.1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 <= (value or 0) <= 1, f"Augmentation.{name} must be from 0 to 1, not {value}.")
        require(self.min_area > 0, "Augmentation.min_area must be above 0.")

    def __call__(
        self, images: Images, index: int, size: int, rng: np.random.Generator, crop: float | None = 1.0
    ) -> tuple[np.ndarray, bool]:
        """uint8 [size, size, 3], and whether it is mirrored, so that its text must be too."""
        image = images.open(index, math.ceil(size * math.sqrt(_WIDEST / self.min_area)))
        image = image.resize(
            (size, size), Image.Resampling.BICUBIC, self._crop(image, rng) or _centre(image, crop)
        )
        mirrored = rng.random() < (self.flip or 0)
        if mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if rng.random() < self.jitter:
            image = self._jitter(image, rng)
        return np.asarray(image), mirrored

    def _crop(self, image: Image.Image, rng: np.random.Generator) -> tuple[float, float, float, float] | None:
        for _ in range(10 if self.min_area < 1 else 0):
            area = image.width * image.height * rng.uniform(self.min_area, 1)
            aspect = _WIDEST ** rng.uniform(-1, 1)
            width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if width <= image.width and height <= image.height:
                left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
                return left, top, left + width, top + height
        return None

    def _jitter(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for which in rng.permutation(4):
            if which < 3:
                image = enhancers[which](image).enhance(1 + rng.uniform(-self.strength, self.strength))
            elif self.hue:
                turn = round(256 * rng.uniform(-self.hue, self.hue))
                table = [*((hue + turn) % 256 for hue in range(256)), *range(256), *range(256)]
                image = image.convert("HSV").point(table).convert("RGB")
        return image
