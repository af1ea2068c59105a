"""Labels, questions and statements for the built-in scenes, made from their ground truth.

Each function gives the scene as it is to be shown, and its items. No answer follows from the text alone.
"""

import random
from typing import Any

from purestep.data.scenes import COLOURS, SHAPES, SIDE, Scene, Thing, describe, relation

Shown = tuple[Scene, list[Any]]

_PREDICATES = {"left": "to the left of", "right": "to the right of", "above": "above", "below": "under"}
_OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}


def _name(thing: Thing) -> str:
    return f"{thing.colour} {thing.shape}"


def _absent_colour(scene: Scene, rng: random.Random) -> str:
    return rng.choice([colour for colour in COLOURS if all(colour != t.colour for t in scene.things)])


def captions(scene: Scene) -> Shown:
    return scene, describe(scene)


def one_thing(scene: Scene) -> Shown:
    """One of the things alone, in one of 24 classes such as "red circle"."""
    thing = random.Random(repr(scene)).choice(scene.things)
    return scene._replace(things=(thing,)), [[_name(thing), True]]


def unlabelled(scene: Scene) -> Shown:
    return scene, []


def all_things(scene: Scene) -> Shown:
    return scene, [[_name(thing), True] for thing in scene.things]


def questions(scene: Scene) -> Shown:
    rng = random.Random(repr(scene))
    shapes = [thing.shape for thing in scene.things]
    first, second, third = (rng.choice(scene.things) for _ in range(3))
    colour = rng.choice((third.colour, _absent_colour(scene, rng)))
    counted = rng.choice(SHAPES)
    asked = [
        (f"what shape is the {first.colour} thing?", first.shape, "other"),
        (f"what size is the {second.colour} thing?", second.size, "other"),
        (f"is there anything {colour}?", "yes" if colour == third.colour else "no", "yes/no"),
        (f"how many {counted} shapes are there?", str(shapes.count(counted)), "number"),
    ]
    if unique := [thing for thing in scene.things if shapes.count(thing.shape) == 1]:
        thing = rng.choice(unique)
        asked.append((f"what colour is the {thing.shape}?", thing.colour, "other"))
    return scene, [{"question": text, "answers": [answer], "type": kind} for text, answer, kind in asked]


def memes(scene: Scene) -> Shown:
    """Two claims about the picture. The label is 1 for a lie."""
    rng = random.Random(repr(scene))
    items = []
    for _ in range(2):
        thing, lie = rng.choice(scene.things), rng.random() < 0.4
        colour = _absent_colour(scene, rng) if lie else thing.colour
        text = rng.choice(("look at my {} {}", "what a lovely {} {}", "i only see a {} {}"))
        items.append({"text": text.format(colour, thing.shape), "tags": [], "label": int(lie)})
    return scene, items


def relations(scene: Scene) -> Shown:
    """Half are true. Of the rest, a third has the wrong predicate, and two thirds misname the subject."""
    rng = random.Random(repr(scene))
    items = []
    for _ in range(2):
        subject, other = rng.sample(scene.things, 2)
        direction, named, draw = relation(subject, other), subject, rng.random()
        if draw < 1 / 6:
            direction = _OPPOSITE[direction]
        elif draw < 1 / 2:
            named = subject._replace(colour=_absent_colour(scene, rng))
        items.append(
            {
                "subject": _name(named),
                "predicate": _PREDICATES[direction],
                "object": other.shape,
                "boxes": [[edge / SIDE for edge in thing.box] for thing in (subject, other)],
                "label": int(draw >= 1 / 2),
            }
        )
    return scene, items
