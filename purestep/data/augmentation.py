"""Turns an image into square pixels, at random for training and by a centre crop for evaluation.

It uses Pillow and explicit generators, so the result doesn't depend on threads or workers.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from purestep.core.errors import require
from purestep.data.images import Images

_SIDES = re.compile(r"\b(left|right)(?=(?:most)?\b)", re.IGNORECASE)
_WIDEST = 4 / 3


def mirror_text(text: str) -> str:
    """Exchanges the words "left" and "right". "bright" stays."""

    def opposite(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    return _SIDES.sub(opposite, text)


def centre_crop(images: Images, index: int, size: int) -> np.ndarray:
    """The largest central square, as uint8 [size, size, 3]."""
    image = images.open(index, size)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, _central_square(image)))


def _central_square(image: Image.Image) -> tuple[float, float, float, float]:
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return left, top, left + side, top + side


@dataclass(frozen=True)
class Augmentation:
    """VirTex's pipeline: a random resized crop, a flip, and colour jitter.

    `min_area` is the smallest share of the image that a crop covers; 1 turns cropping off.
    `flip` and `jitter` are probabilities. `strength` bounds brightness, contrast and saturation.
    """

    min_area: float = 0.2
    flip: float = 0.5
    jitter: float = 0.8
    strength: float = 0.4
    hue: float = 0.1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 <= value <= 1, f"Augmentation.{name} must be from 0 to 1, not {value}.")
        require(self.min_area > 0, "Augmentation.min_area must be above 0.")

    def __call__(
        self, images: Images, index: int, size: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, bool]:
        """uint8 [size, size, 3], and whether it is mirrored, so that its text must be too."""
        image = images.open(index, math.ceil(size * math.sqrt(_WIDEST / self.min_area)))
        image = image.resize((size, size), Image.Resampling.BICUBIC, self._crop(image, rng))
        mirrored = rng.random() < self.flip
        if mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if rng.random() < self.jitter:
            image = self._jitter(image, rng)
        return np.asarray(image), mirrored

    def _crop(self, image: Image.Image, rng: np.random.Generator) -> tuple[float, float, float, float]:
        for _ in range(10 if self.min_area < 1 else 0):
            area = image.width * image.height * rng.uniform(self.min_area, 1)
            aspect = _WIDEST ** rng.uniform(-1, 1)
            width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if width <= image.width and height <= image.height:
                left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
                return left, top, left + width, top + height
        return _central_square(image)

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
