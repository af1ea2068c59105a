"""The kinds of annotation: for each, how files are read, and what the built-in scenes give instead."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from purestep.data import scene_items
from purestep.data.caption_formats import read_captions
from purestep.data.entries import Annotations
from purestep.data.judgement_formats import read_memes, read_relations
from purestep.data.label_formats import read_image_folder, read_labels
from purestep.data.question_formats import read_questions
from purestep.data.scenes import Scene


class Kind(NamedTuple):
    name: str
    read: Callable[[Path], Annotations]
    of_scene: Callable[[Scene], scene_items.Shown]
    needs_items: bool = True  # An image with none is left out.


CAPTIONS = Kind("captions", read_captions, scene_items.captions)
LABELS = Kind("labels", read_labels, scene_items.one_thing, needs_items=False)
INSTANCES = Kind("labels", read_labels, scene_items.all_things)
QUESTIONS = Kind("questions", read_questions, scene_items.questions)
MEMES = Kind("memes", read_memes, scene_items.memes)
RELATIONS = Kind("relations", read_relations, scene_items.relations)
IMAGES = Kind("images", read_image_folder, scene_items.unlabelled, needs_items=False)
