"""The kinds of annotation that tasks ask for, such as captions or labels."""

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
    """A kind of annotation, with what a task needs of it.

    Attributes:
        name: its key in `READERS`.
        of_scene: gives a built-in scene's items of this kind, for a run without `--data`.
        needs_items: whether an image without items is left out.
        with_columns: whether the splits keep a table's columns, as for reward functions.
        as_written: whether text keeps its white space, and a conversation stays whole.
        is_scored: whether val and test need their answers. Otherwise the data is only predicted for.
        with_pairs: whether each conversation has a chosen and a rejected answer.
    """

    name: str
    of_scene: Callable[[Scene], scene_items.SceneWithItems]
    needs_items: bool = True
    with_columns: bool = False
    as_written: bool = False
    is_scored: bool = True
    with_pairs: bool = False

    def title(self) -> str:
        """Returns what users call this kind."""
        return "preferences" if self.with_pairs else self.name

    def make_plan(self, settings: ReadingSettings) -> Plan:
        """Returns a new plan for reading this kind with these `settings`."""
        return Plan(
            settings,
            as_written=self.as_written,
            keeps_all_columns=self.with_columns,
            reads_pairs=self.with_pairs,
        )

    def read(self, path: Path, settings: ReadingSettings | None = None) -> Annotations:
        """Returns the annotations of this kind at `path`, read with these `settings`."""
        return read_annotations(self.name, path, self.make_plan(settings or ReadingSettings()))

    def describe_reading(self) -> str:
        """Returns a text that differs between any two kinds that read the same files differently."""
        return repr({name: value for name, value in self._asdict().items() if name != "of_scene"})


CAPTIONS = Kind("captions", scene_items.with_captions)
LABELS = Kind("labels", scene_items.with_one_label, needs_items=False)
INSTANCES = Kind("labels", scene_items.with_all_labels)
QUESTIONS = Kind("questions", scene_items.with_questions)
CONVERSATIONS = Kind("conversations", scene_items.with_questions, as_written=True)
PREFERENCES = Kind("conversations", scene_items.with_preferences, as_written=True, with_pairs=True)
MEMES = Kind("memes", scene_items.with_memes)
RELATIONS = Kind("relations", scene_items.with_relations)
IMAGES = Kind("images", scene_items.without_items, needs_items=False)
