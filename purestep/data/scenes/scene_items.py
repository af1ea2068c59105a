"""Labels, questions and statements for the built-in scenes, made from their ground truth.

Each function gives the scene as it is to be shown, and its items. No answer follows from the text alone.
"""

import random
from collections.abc import Collection
from typing import Any

from purestep.data.scenes.scenes import COLOURS, SHAPES, SIDE, Scene, Thing, describe, relation

Shown = tuple[Scene, list[Any]]

_PREDICATES = {"left": "to the left of", "right": "to the right of", "above": "above", "below": "under"}
_OPPOSITE = {"left": "right", "right": "left", "above": "below", "below": "above"}


def _name(thing: Thing) -> str:
    return f"{thing.colour} {thing.shape}"


def some_colour(rng: random.Random, but: Collection[str] = ()) -> str:
    """Some colours are spoken of more than others, as in people's texts.

    With all equally likely, neither text nor image would say anything alone, and a model from scratch
    would find no first step towards joining them.
    """
    weights = [0 if colour in but else 0.55**rank for rank, colour in enumerate(COLOURS)]
    return rng.choices(list(COLOURS), weights)[0]


def _colours(scene: Scene) -> dict[str, Thing]:
    return {thing.colour: thing for thing in scene.things}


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
    rng, things = random.Random(repr(scene)), _colours(scene)
    shapes, absent = [thing.shape for thing in scene.things], COLOURS.keys() - things.keys()
    first, second, third = some_colour(rng, absent), some_colour(rng, absent), some_colour(rng)
    counted = rng.choice(SHAPES)
    asked = [
        (f"what shape is the {first} thing?", things[first].shape, "other"),
        (f"what size is the {second} thing?", things[second].size, "other"),
        (f"is there anything {third}?", "yes" if third in things else "no", "yes/no"),
        (f"how many {counted} shapes are there?", str(shapes.count(counted)), "number"),
    ]
    if unique := [thing for thing in scene.things if shapes.count(thing.shape) == 1]:
        thing = rng.choice(unique)
        asked.append((f"what colour is the {thing.shape}?", thing.colour, "other"))
    return scene, [{"question": text, "answers": [answer], "type": kind} for text, answer, kind in asked]


def memes(scene: Scene) -> Shown:
    """Two claims that the picture shows a colour. The label is 1 for a lie."""
    rng, items = random.Random(repr(scene)), []
    for wording in rng.sample(("look at my {} thing", "what a lovely {} shape", "i can see something {}"), 2):
        colour = some_colour(rng)
        items.append(
            {"text": wording.format(colour), "tags": [], "label": int(colour not in _colours(scene))}
        )
    return scene, items


def relations(scene: Scene) -> Shown:
    """About half are true. Most of the rest give the subject a wrong colour, and some the wrong predicate."""
    rng, things, items = random.Random(repr(scene)), _colours(scene), []
    for _ in range(2):
        colour = some_colour(rng)
        colour = colour if colour in things else some_colour(rng)
        subject = things.get(colour) or rng.choice(scene.things)
        other = rng.choice([thing for thing in scene.things if thing != subject])
        direction, is_reversed = relation(subject, other), rng.random() < 0.15
        items.append(
            {
                "subject": f"{colour} {subject.shape}",
                "predicate": _PREDICATES[_OPPOSITE[direction] if is_reversed else direction],
                "object": other.shape,
                "boxes": [[edge / SIDE for edge in thing.box] for thing in (subject, other)],
                "label": int(colour == subject.colour and not is_reversed),
            }
        )
    return scene, items
