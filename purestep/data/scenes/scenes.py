"""The built-in data: generated pictures of coloured shapes, with their ground truth and captions."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIDE = 48
SHAPES = ("circle", "square", "triangle", "cross")
COLOURS = {
    "red": (220, 50, 50),
    "green": (50, 180, 70),
    "blue": (60, 100, 235),
    "yellow": (235, 215, 50),
    "purple": (165, 70, 205),
    "white": (235, 235, 235),
}
SIZES = {"small": (10, 12), "large": (17, 20)}

_OVERSAMPLING = 3
# How often a thing is named by its shape, by colour and shape, and by size too. As in people's captions,
# the likeliest wording is the least informative one, which is the gap between likelihood and CIDEr.
_DETAIL_FRACTIONS = (0.4, 0.33, 0.27)
_OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}
_SIZE_WORDS = {"small": ("small", "small", "little"), "large": ("large", "large", "big")}
_RELATION_WORDS = {
    "left": ("to the left of", "left of"),
    "right": ("to the right of", "right of"),
    "above": ("above", "over"),
    "below": ("below", "under"),
}
_RELATION_TO_IT = {"left": "on its left", "right": "on its right", "above": "above it", "below": "below it"}


class Thing(NamedTuple):
    shape: str
    colour: str
    size: str
    box: tuple[int, int, int, int]  # x0, y0, x1, y1 in pixels, with x1 and y1 just outside


class Scene(NamedTuple):
    things: tuple[Thing, ...]  # the largest first
    background: int  # a grey level


def relation(thing: Thing, other: Thing) -> str:
    """Where `thing` lies from `other`, along the axis on which their centres are further apart."""
    across, down = (thing.box[i] + thing.box[i + 2] - other.box[i] - other.box[i + 2] for i in (0, 1))
    if abs(across) >= abs(down):
        return "left" if across < 0 else "right"
    return "above" if down < 0 else "below"


def make_scene(split: str, index: int) -> Scene:
    """Two or three things of different colours that don't touch. A run's seed doesn't change them."""
    rng = random.Random(f"scene {split} {index}")
    colours = rng.sample(list(COLOURS), rng.choice((2, 3)))
    things: list[Thing] = []
    while len(things) < len(colours):
        size = rng.choice(list(SIZES))
        side = rng.randint(*SIZES[size])
        x, y = rng.randint(0, SIDE - side), rng.randint(0, SIDE - side)
        if all(x > x1 or x + side < x0 or y > y1 or y + side < y0 for *_, (x0, y0, x1, y1) in things):
            things.append(Thing(rng.choice(SHAPES), colours[len(things)], size, (x, y, x + side, y + side)))
        elif rng.random() < 0.02:  # The first things may have left no room.
            things.clear()
    return Scene(tuple(sorted(things, key=lambda thing: thing.box[0] - thing.box[2])), rng.randint(10, 70))


def describe(scene: Scene) -> list[str]:
    """Five true captions. Like people's, they differ in wording and in what they leave out."""
    rng = random.Random(repr(scene))

    def name(thing: Thing) -> str:
        size, detail = rng.choice(_SIZE_WORDS[thing.size]), rng.choices((1, 2, 3), _DETAIL_FRACTIONS)[0]
        return " ".join([size, thing.colour, thing.shape][-detail:])

    def pair() -> tuple[str, str, str]:
        thing, other = scene.things[:2] if rng.random() < 0.6 else rng.sample(scene.things, 2)
        return name(thing), relation(thing, other), name(other)

    (a, ab, b), (c, cd, d), (e, ef, f) = pair(), pair(), pair()
    *most, last = (f"a {name(thing)}" for thing in scene.things)
    return [
        f"a {a} {rng.choice(_RELATION_WORDS[ab])} a {b}",
        f"the {c} is {rng.choice(_RELATION_WORDS[cd])} a {d}",
        f"a {e} with a {f} {_RELATION_TO_IT[_OPPOSITE[ef]]}",
        f"{rng.choice(('there is', 'a picture of'))} {', '.join(most)} and {last}",
        f"{('two', 'three')[len(most) - 1]} shapes {rng.choice(('including', 'with'))} a "
        f"{name(scene.things[0])}",
    ]


def draw(scene: Scene) -> Image.Image:
    image = Image.new("RGB", (SIDE * _OVERSAMPLING,) * 2, (scene.background,) * 3)
    pen = ImageDraw.Draw(image)
    for thing in scene.things:
        x0, y0, x1, y1 = (edge * _OVERSAMPLING - (corner > 1) for corner, edge in enumerate(thing.box))
        fill, third = COLOURS[thing.colour], (x1 - x0) // 3
        if thing.shape == "circle":
            pen.ellipse((x0, y0, x1, y1), fill)
        elif thing.shape == "square":
            pen.rectangle((x0, y0, x1, y1), fill)
        elif thing.shape == "triangle":
            pen.polygon([(x0, y1), (x1, y1), ((x0 + x1) / 2, y0)], fill)
        else:
            pen.rectangle((x0 + third, y0, x1 - third, y1), fill)
            pen.rectangle((x0, y0 + third, x1, y1 - third), fill)
    return image.reduce(_OVERSAMPLING)


@dataclass(frozen=True)
class SceneImages:
    scenes: Sequence[Scene]
    bits = None

    def __len__(self) -> int:
        return len(self.scenes)

    def open(self, index: int, short_side: int) -> Image.Image:
        return draw(self.scenes[index])

    def detections(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """What a perfect detector would give: boxes [R, 4] in fractions of the side, and classes [R, 24]."""
        things = self.scenes[index].things
        classes = [list(COLOURS).index(t.colour) * len(SHAPES) + SHAPES.index(t.shape) for t in things]
        boxes = np.array([thing.box for thing in things], np.float32) / SIDE
        return boxes, np.eye(len(COLOURS) * len(SHAPES), dtype=np.float32)[classes]

    def digests(self, cache_dir: Path) -> Sequence[str]:
        return [hashlib.sha256(repr(scene).encode()).hexdigest()[:16] for scene in self.scenes]

    def picture_digests(self, cache_dir: Path) -> Sequence[str]:
        return self.digests(cache_dir)
