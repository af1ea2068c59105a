"""The built-in data: generated pictures of coloured shapes, with their ground truth and captions."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from purestep.utils.hashing import hash_text

SIDE = 48  # of a picture, in pixels
SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {
    "red": (220, 50, 50),
    "green": (50, 180, 70),
    "blue": (60, 100, 235),
    "yellow": (235, 215, 50),
    "purple": (165, 70, 205),
    "white": (235, 235, 235),
}
SIZES = {"small": (10, 12), "large": (17, 20)}  # the least and the most pixels of a side

_OVERSAMPLING = 3
# How often a thing is named by its shape, by colour and shape, and by size too. As in people's captions,
# the likeliest wording is the least informative one, which is the gap between likelihood and CIDEr.
_DETAIL_FRACTIONS = (0.4, 0.33, 0.27)
OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}
_SIZE_WORDS = {"small": ("small", "small", "little"), "large": ("large", "large", "big")}
_RELATION_WORDS = {
    "left": ("to the left of", "left of"),
    "right": ("to the right of", "right of"),
    "above": ("above", "over"),
    "below": ("below", "under"),
}
_RELATION_TO_IT = {"left": "on its left", "right": "on its right", "above": "above it", "below": "below it"}


# The `repr` of a `Scene` seeds its texts and gives its digest, so the names in these two classes must stay.
class Thing(NamedTuple):
    """A coloured shape in a scene.

    Attributes:
        shape: one of `SHAPES`.
        colour: one of `COLOURS`.
        size: one of `SIZES`.
        box: x0, y0, x1, y1 in pixels, with x1 and y1 just outside.
    """

    shape: str
    colour: str
    size: str
    box: tuple[int, int, int, int]


class Scene(NamedTuple):
    """The ground truth of one picture.

    Attributes:
        things: what it shows, the largest first.
        background: a grey level.
    """

    things: tuple[Thing, ...]
    background: int


def relation(thing: Thing, other: Thing) -> str:
    """Returns where `thing` lies from `other`, along the axis on which their centres are further apart."""
    across, down = (thing.box[i] + thing.box[i + 2] - other.box[i] - other.box[i + 2] for i in (0, 1))
    if abs(across) >= abs(down):
        return "left" if across < 0 else "right"
    return "above" if down < 0 else "below"


def make_scene(split: str, index: int) -> Scene:
    """Returns the scene at `index` of a `split`: two or three things of different colours that don't touch.

    A run's seed doesn't change it.

    Example:
        >>> scene = make_scene("train", 0)
        >>> draw(scene).size, len(describe(scene))
        ((48, 48), 5)
    """
    rng = random.Random(f"scene {split} {index}")
    colours = rng.sample(list(COLOURS), rng.choice((2, 3)))
    things: list[Thing] = []
    while len(things) < len(colours):
        size = rng.choice(list(SIZES))
        side = rng.randint(*SIZES[size])
        x, y = rng.randint(0, SIDE - side), rng.randint(0, SIDE - side)
        boxes = (thing.box for thing in things)
        if all(x > x1 or x + side < x0 or y > y1 or y + side < y0 for x0, y0, x1, y1 in boxes):
            things.append(Thing(rng.choice(SHAPES), colours[len(things)], size, (x, y, x + side, y + side)))
        elif rng.random() < 0.02:  # The first things may have left no room.
            things.clear()
    things.sort(key=lambda thing: thing.box[2] - thing.box[0], reverse=True)
    return Scene(tuple(things), background=rng.randint(10, 70))


def describe(scene: Scene) -> list[str]:
    """Returns five true captions of `scene`. Like people's, they differ in wording and in what they omit."""
    rng = random.Random(repr(scene))

    def name(thing: Thing) -> str:
        size = rng.choice(_SIZE_WORDS[thing.size])
        word_count = rng.choices((1, 2, 3), _DETAIL_FRACTIONS)[0]
        return " ".join([size, thing.colour, thing.shape][-word_count:])

    def choose_pair() -> tuple[str, str, str]:
        thing, other = scene.things[:2] if rng.random() < 0.6 else rng.sample(scene.things, 2)
        return name(thing), relation(thing, other), name(other)

    pairs = [choose_pair() for _ in range(3)]
    *most, last = (f"a {name(thing)}" for thing in scene.things)

    subject, direction, other = pairs[0]
    captions = [f"a {subject} {rng.choice(_RELATION_WORDS[direction])} a {other}"]
    subject, direction, other = pairs[1]
    captions.append(f"the {subject} is {rng.choice(_RELATION_WORDS[direction])} a {other}")
    subject, direction, other = pairs[2]
    captions.append(f"a {subject} with a {other} {_RELATION_TO_IT[OPPOSITE[direction]]}")
    captions.append(f"{rng.choice(('there is', 'a picture of'))} {', '.join(most)} and {last}")
    count = "three" if len(scene.things) == 3 else "two"
    captions.append(f"{count} shapes {rng.choice(('including', 'with'))} a {name(scene.things[0])}")
    return captions


def draw(scene: Scene) -> Image.Image:
    """Returns the picture of `scene`, in RGB, with smooth edges."""
    image = Image.new("RGB", (SIDE * _OVERSAMPLING,) * 2, (scene.background,) * 3)
    pen = ImageDraw.Draw(image)
    for thing in scene.things:
        x0, y0, x1, y1 = (edge * _OVERSAMPLING for edge in thing.box)
        x1, y1 = x1 - 1, y1 - 1  # Pillow's boxes include their far edges.
        fill = COLOURS[thing.colour]
        if thing.shape == "circle":
            pen.ellipse((x0, y0, x1, y1), fill)
        elif thing.shape == "square":
            pen.rectangle((x0, y0, x1, y1), fill)
        elif thing.shape == "triangle":
            pen.polygon([(x0, y1), (x1, y1), ((x0 + x1) / 2, y0)], fill)
        else:
            third = (x1 - x0) // 3
            pen.rectangle((x0 + third, y0, x1 - third, y1), fill)
            pen.rectangle((x0, y0 + third, x1, y1 - third), fill)
    return image.reduce(_OVERSAMPLING)


@dataclass(frozen=True)
class SceneImages:
    """The `Images` of some scenes, which are drawn when they are opened.

    Attributes:
        scenes: the ground truth of each image.
    """

    scenes: Sequence[Scene]
    bits = None

    def __len__(self) -> int:
        return len(self.scenes)

    def open(self, index: int, short_side: int) -> Image.Image:
        """Draws the scene at `index`. It always has the same size, whatever `short_side` is."""
        return draw(self.scenes[index])

    def detections(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns what a perfect detector would find in the scene at `index`.

        Returns:
            The boxes, float32 [R, 4] in fractions of the side, and the classes, one-hot float32 [R, 24].
        """
        things = self.scenes[index].things
        classes = [
            list(COLOURS).index(thing.colour) * len(SHAPES) + SHAPES.index(thing.shape) for thing in things
        ]
        boxes = np.array([thing.box for thing in things], np.float32) / SIDE
        return boxes, np.eye(len(COLOURS) * len(SHAPES), dtype=np.float32)[classes]

    def digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns a digest of each scene. That is quick, so `cache_dir` isn't used."""
        return [hash_text(repr(scene), digits=16) for scene in self.scenes]

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        """Returns `digests(cache_dir)`, since a scene is stored in only one way."""
        return self.digests(cache_dir)
