"""Turns an image into square pixels, at random for training and by a centre crop for evaluation.

It uses Pillow and explicit generators, so the result doesn't depend on threads or workers.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from purestep.data.images.image_files import Images
from purestep.utils.errors import require

_SIDE_WORD = re.compile(r"\b(left|right)(?=(?:most)?\b)", re.IGNORECASE)
_WIDEST_ASPECT = 4 / 3
_CROP_ATTEMPTS = 10

_Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels


def mirror_text(text: str) -> str:
    """Exchanges the words "left" and "right" in `text`, so that it fits the mirrored image.

    Example:
        >>> mirror_text("Left of the bright, rightmost lamp")
        'Right of the bright, leftmost lamp'
    """

    def opposite_word(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        if match[0].isupper():
            return word.upper()
        return word.title() if match[0].istitle() else word

    return _SIDE_WORD.sub(opposite_word, text)


def mirror_item(item: Any) -> Any:
    """Returns `item` for the mirrored image. It is a caption, or lists and dicts of texts and "boxes"."""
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
    """Returns `boxes` for the mirrored image. They are [..., 4]: x0, y0, x1, y1 in fractions of the sides."""
    return np.stack([1 - boxes[..., 2], boxes[..., 1], 1 - boxes[..., 0], boxes[..., 3]], -1)


def centre_crop(images: Images, index: int, size: int, crop: float | None = 1.0) -> np.ndarray:
    """Returns the middle of an image as uint8 [size, size, 3].

    Args:
        images: the data set's images.
        index: which of them to open.
        size: the side of the result, in pixels.
        crop: the fraction of the short side that the square covers. None stretches the whole image.
    """
    image = images.open(index, math.ceil(size / (crop or 1)))
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, _centre_box(image, crop)))


def _centre_box(image: Image.Image, crop: float | None) -> _Box:
    if crop is None:
        return 0, 0, image.width, image.height
    side = min(image.size) * crop
    left = (image.width - side) / 2
    top = (image.height - side) / 2
    return left, top, left + side, top + side


@dataclass(frozen=True)
class Augmentation:
    """VirTex's augmentation of training images: a random resized crop, a flip, and colour jitter.

    Attributes:
        min_area: the smallest fraction of the image that a crop covers. 1 turns cropping off.
        flip: the probability of mirroring an image. A flip may make a label or a text false. So if this is
            unset, it is 0.5 for the built-in scenes and for the data that `Vision.flip_names` matches, and
            otherwise 0.
        jitter: the probability of changing an image's colours.
        strength: the largest change of brightness, contrast and saturation, as a fraction.
        hue: the largest change of hue, as a fraction of the colour circle.

    Example:
        >>> import numpy as np
        >>> from purestep.data.scenes.scenes import SceneImages, make_scene
        >>> images = SceneImages([make_scene("train", 0)])
        >>> pixels, is_mirrored = Augmentation(flip=1.0)(images, 0, 32, np.random.default_rng(0))
        >>> pixels.shape, is_mirrored
        ((32, 32, 3), True)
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
        """Draws a random view of an image.

        Args:
            images: the data set's images.
            index: which of them to open.
            size: the side of the result, in pixels.
            rng: the generator for this visit of the example.
            crop: as for `centre_crop`, which stands in when there is no random crop.

        Returns:
            The pixels, uint8 [size, size, 3], and whether they are mirrored, so that their text must be too.
        """
        image = images.open(index, math.ceil(size * math.sqrt(_WIDEST_ASPECT / self.min_area)))
        box = self._draw_box(image, rng)
        if box is None:
            box = _centre_box(image, crop)
        image = image.resize((size, size), Image.Resampling.BICUBIC, box)
        is_mirrored = rng.random() < (self.flip or 0)
        if is_mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if rng.random() < self.jitter:
            image = self._jitter_colours(image, rng)
        return np.asarray(image), is_mirrored

    def _draw_box(self, image: Image.Image, rng: np.random.Generator) -> _Box | None:
        """Returns a random box to crop, or None if cropping is off or no attempt fits in the image."""
        if self.min_area >= 1:
            return None
        for _ in range(_CROP_ATTEMPTS):
            area = image.width * image.height * rng.uniform(self.min_area, 1)
            aspect = _WIDEST_ASPECT ** rng.uniform(-1, 1)
            width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
            if width <= image.width and height <= image.height:
                left = rng.uniform(0, image.width - width)
                top = rng.uniform(0, image.height - height)
                return left, top, left + width, top + height
        return None

    def _jitter_colours(self, image: Image.Image, rng: np.random.Generator) -> Image.Image:
        """Changes brightness, contrast, saturation and hue, in a random order."""
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for change in rng.permutation(len(enhancers) + 1):
            if change < len(enhancers):
                image = enhancers[change](image).enhance(1 + rng.uniform(-self.strength, self.strength))
            elif self.hue:
                turn = round(256 * rng.uniform(-self.hue, self.hue))
                table = [*((hue + turn) % 256 for hue in range(256)), *range(256), *range(256)]
                image = image.convert("HSV").point(table).convert("RGB")
        return image
