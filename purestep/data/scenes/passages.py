"""The built-in data for extractive question answering: a passage about a scene, and a question on it."""

import random
from typing import Any

from purestep.data.scenes.scene_items import some_colour
from purestep.data.scenes.scenes import COLOURS, SIDE, Thing, make_scene


def passage_row(split: str, index: int) -> dict[str, Any]:
    """With SQuAD's fields. One question in five asks about a colour that the scene lacks."""
    scene, rng = make_scene(f"passage {split}", index), random.Random(f"passage {split} {index}")
    things = rng.sample(scene.things, len(scene.things))
    present = [thing.colour for thing in things]
    absent = [colour for colour in COLOURS if colour not in present]
    colour = some_colour(rng, but=present if rng.random() < 0.2 else absent)
    asks_where, context, answers = rng.random() < 0.5, "", []
    for thing in things:
        what, where = f"{thing.size} {thing.shape}", _place(thing)
        sentence = rng.choice((f"is a {what} at the {where}", f"at the {where} is a {what}"))
        sentence = f"The {thing.colour} thing {sentence}. "
        if thing.colour == colour:
            text = where if asks_where else what
            answers.append({"text": text, "answer_start": len(context) + sentence.index(text)})
        context += sentence
    question = f"{'Where' if asks_where else 'What'} is the {colour} thing?"
    return {"question_id": f"{split}-{index}", "question": question, "context": context, "answers": answers}


def _place(thing: Thing) -> str:
    x0, y0, x1, y1 = thing.box
    return f"{'top' if y0 + y1 < SIDE else 'bottom'} {'left' if x0 + x1 < SIDE else 'right'}"
