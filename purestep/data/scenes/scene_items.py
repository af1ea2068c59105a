"""Labels, questions and statements for the built-in scenes, made from their ground truth.

No answer follows from the text alone.
"""

import random
from collections.abc import Collection
from typing import Any

from purestep.data.scenes.scenes import (
    COLOURS,
    OPPOSITE,
    SHAPES,
    SIDE,
    Scene,
    Thing,
    describe,
    make_scene,
    relation,
)

SceneWithItems = tuple[Scene, list[Any]]  # a scene as it is to be shown, and its items

_PREDICATES = {"left": "to the left of", "right": "to the right of", "above": "above", "below": "under"}


def _class_of(thing: Thing) -> str:
    return f"{thing.colour} {thing.shape}"


def _draw_colour(rng: random.Random, but: Collection[str] = ()) -> str:
    """Draws any colour `but` those given. Some are spoken of more than others, as in people's texts.

    With all equally likely, neither text nor image would say anything alone, and a model from scratch
    would find no first step towards joining them.
    """
    weights = [0 if colour in but else 0.55**rank for rank, colour in enumerate(COLOURS)]
    return rng.choices(list(COLOURS), weights)[0]


def _things_by_colour(scene: Scene) -> dict[str, Thing]:
    return {thing.colour: thing for thing in scene.things}


def with_captions(scene: Scene) -> SceneWithItems:
    """Returns `scene` with five captions."""
    return scene, describe(scene)


def with_one_label(scene: Scene) -> SceneWithItems:
    """Returns one thing of `scene` alone, with its label: one of 24 classes such as "red circle"."""
    thing = random.Random(repr(scene)).choice(scene.things)
    return scene._replace(things=(thing,)), [[_class_of(thing), True]]


def without_items(scene: Scene) -> SceneWithItems:
    """Returns `scene` with no items, for tasks that need only images."""
    return scene, []


def with_all_labels(scene: Scene) -> SceneWithItems:
    """Returns `scene` with a label for each of its things."""
    return scene, [[_class_of(thing), True] for thing in scene.things]


def with_questions(scene: Scene) -> SceneWithItems:
    """Returns `scene` with four or five questions in VQA's form."""
    rng = random.Random(repr(scene))
    things = _things_by_colour(scene)
    shapes = [thing.shape for thing in scene.things]
    absent = COLOURS.keys() - things.keys()
    first, second, third = _draw_colour(rng, absent), _draw_colour(rng, absent), _draw_colour(rng)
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


def with_preferences(scene: Scene) -> SceneWithItems:
    """Returns `scene` with two pairs of captions. The chosen one lists all things, and the other is worse.

    One rejected caption names a colour that isn't there, and the other is true but says less.
    """
    rng = random.Random(repr(scene))
    phrases = [f"a {thing.size} {thing.colour} {thing.shape}" for thing in scene.things]
    chosen = " and ".join(phrases)
    invented = chosen.replace(rng.choice(scene.things).colour, _draw_colour(rng, _things_by_colour(scene)))
    question = "Describe this image in one short sentence."
    return scene, [
        {"question": question, "answers": [chosen], "rejected": rejected}
        for rejected in (invented, rng.choice(describe(scene)[:2]))
    ]


def with_memes(scene: Scene) -> SceneWithItems:
    """Returns `scene` with two claims that it shows a colour. The label is 1 for a lie."""
    rng = random.Random(repr(scene))
    items = []
    for wording in rng.sample(("look at my {} thing", "what a lovely {} shape", "i can see something {}"), 2):
        colour = _draw_colour(rng)
        items.append(
            {"text": wording.format(colour), "tags": [], "label": int(colour not in _things_by_colour(scene))}
        )
    return scene, items


def with_relations(scene: Scene) -> SceneWithItems:
    """Returns `scene` with two statements about where one thing lies from another.

    About half are true. Most of the rest give the subject a wrong colour, and some the wrong predicate.
    """
    rng = random.Random(repr(scene))
    things = _things_by_colour(scene)
    items = []
    for _ in range(2):
        colour = _draw_colour(rng)
        if colour not in things:
            colour = _draw_colour(rng)
        subject = things[colour] if colour in things else rng.choice(scene.things)
        other = rng.choice([thing for thing in scene.things if thing != subject])
        direction = relation(subject, other)
        is_reversed = rng.random() < 0.15
        items.append(
            {
                "subject": f"{colour} {subject.shape}",
                "predicate": _PREDICATES[OPPOSITE[direction] if is_reversed else direction],
                "object": other.shape,
                "boxes": [[edge / SIDE for edge in thing.box] for thing in (subject, other)],
                "label": int(colour == subject.colour and not is_reversed),
            }
        )
    return scene, items


def passage_row(split: str, index: int) -> dict[str, Any]:
    """Returns the row at `index` of a `split` for extractive question answering, with SQuAD's fields.

    Its context describes a scene. One question in five asks about a colour that the scene lacks.
    """
    scene = make_scene(f"passage {split}", index)
    rng = random.Random(f"passage {split} {index}")
    things = rng.sample(scene.things, len(scene.things))
    present = [thing.colour for thing in things]
    absent = [colour for colour in COLOURS if colour not in present]
    colour = _draw_colour(rng, but=present if rng.random() < 0.2 else absent)
    asks_where = rng.random() < 0.5
    context = ""
    answers = []
    for thing in things:
        what = f"{thing.size} {thing.shape}"
        where = _corner_of(thing)
        sentence = rng.choice((f"is a {what} at the {where}", f"at the {where} is a {what}"))
        sentence = f"The {thing.colour} thing {sentence}. "
        if thing.colour == colour:
            text = where if asks_where else what
            answers.append({"text": text, "answer_start": len(context) + sentence.index(text)})
        context += sentence
    question = f"{'Where' if asks_where else 'What'} is the {colour} thing?"
    return {"question_id": f"{split}-{index}", "question": question, "context": context, "answers": answers}


def _corner_of(thing: Thing) -> str:
    x0, y0, x1, y1 = thing.box
    return f"{'top' if y0 + y1 < SIDE else 'bottom'} {'left' if x0 + x1 < SIDE else 'right'}"
