"""The kinds of annotation: for each, how files are read, and what the built-in scenes give instead."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from purestep.data.formats.entries import Annotations
from purestep.data.formats.readers import read_annotations
from purestep.data.scenes import scene_items
from purestep.data.scenes.scenes import Scene
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ReadingSettings


class Kind(NamedTuple):
    name: str
    of_scene: Callable[[Scene], scene_items.Shown]
    needs_items: bool = True  # An image with none is left out.
    with_columns: bool = False  # The splits keep a table's columns.
    as_written: bool = False  # Text keeps its white space, and a conversation stays whole.
    is_scored: bool = True  # Otherwise the data is only predicted for, and any example may lack its answer.

    def plan(self, stated: ReadingSettings) -> Plan:
        return Plan(stated, as_written=self.as_written, keeps_all_columns=self.with_columns)

    def read(self, path: Path, stated: ReadingSettings | None = None) -> Annotations:
        return read_annotations(self.name, path, self.plan(stated or ReadingSettings()))


CAPTIONS = Kind("captions", scene_items.captions)
LABELS = Kind("labels", scene_items.one_thing, needs_items=False)
INSTANCES = Kind("labels", scene_items.all_things)
QUESTIONS = Kind("questions", scene_items.questions)
CONVERSATIONS = Kind("conversations", scene_items.questions, as_written=True)
MEMES = Kind("memes", scene_items.memes)
RELATIONS = Kind("relations", scene_items.relations)
IMAGES = Kind("images", scene_items.unlabelled, needs_items=False)
