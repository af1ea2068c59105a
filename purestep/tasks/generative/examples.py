"""A split's captions, questions or conversations, each as a conversation with its references."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from purestep.data.formats.question_formats import question_id
from purestep.data.formats.turns import Turn, count_images, is_trained, make_turn, text_of_turn
from purestep.data.images.augmentation import centre_crop
from purestep.data.images.decoding import FULL_SIZE
from purestep.data.images.loading import Images
from purestep.data.packed import Split
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.interface import Record
from purestep.utils.errors import UserError

QUESTION = "{question}"
_PICTURE_SIDE = 160


class Example(NamedTuple):
    """`references` are the right answers to the conversation's last question, and `options` its choices."""

    name: str
    conversation: Conversation
    images: range  # indices into the split's images
    references: list[str] = []
    options: list[str] = []

    def separate_answers(self) -> list[str]:
        """Returns the references that are trained on besides the conversation's own turns."""
        return [] if self.conversation.is_answered() else self.references

    def question(self) -> str:
        return text_of_turn(self.conversation.unanswered().turns[-1])

    def first_turns(self, count: int) -> "Example":
        """Returns the example with only so many turns, of which the last is the assistant's."""
        turns = self.conversation.turns[:count]
        references = [text_of_turn(turns[-1])] if is_trained(turns[-1]) else []
        return Example(
            self.name, self.conversation._replace(turns=turns), self.images[: count_images(turns)], references
        )

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error


@dataclass(frozen=True)
class Wording:
    """What a run adds to its data: a `prompt` around each of the user's turns, and a `system` turn."""

    prompt: str
    system: str | None

    def apply(self, turns: list[Turn]) -> list[Turn]:
        worded = [self._around(turn) if turn["role"] == "user" else turn for turn in turns]
        if self.system and turns[0]["role"] != "system":
            return [make_turn("system", self.system), *worded]
        return worded

    def _around(self, turn: Turn) -> Turn:
        parts = list(turn["content"])
        texts = [index for index, part in enumerate(parts) if part["type"] == "text"]
        if self.prompt == QUESTION:
            return turn
        if not texts:
            return turn | {"content": [*parts, {"type": "text", "text": self.prompt.replace(QUESTION, "")}]}
        before, _, after = self.prompt.partition(QUESTION)
        first, last = texts[0], texts[-1]
        parts[first] = {"type": "text", "text": before + parts[first]["text"]}
        after = after.replace(QUESTION, text_of_turn(turn))
        parts[last] = {"type": "text", "text": parts[last]["text"] + after}
        return turn | {"content": parts}


@dataclass(frozen=True)
class Examples:
    """A split's items if it `has_questions`, and otherwise its images.

    `kept` lists those that aren't left out, if any are. `turn_counts` says how many turns the cut ones keep.
    """

    split: Split
    has_questions: bool
    wording: Wording
    kept: np.ndarray | None = None
    turn_counts: Mapping[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        if self.kept is not None:
            return len(self.kept)
        return self.split.item_count() if self.has_questions else len(self.split)

    def __getitem__(self, index: int) -> Example:
        entry, stored = self.entry(index), self._stored(index)
        name, images = self.split.names[entry], self.split.image_indices(entry)
        if not self.has_questions:
            turns = self.wording.apply([make_turn("user", "", 1)])
            return Example(name, Conversation(turns), images, self.split.items(entry))
        item = self.split.item(stored)
        turns = self.wording.apply(item.get("turns") or [make_turn("user", item["question"], 1)])
        example = Example(
            f"{item['row']} ({name})" if "row" in item else name,
            Conversation(turns, item.get("template", {})),
            images,
            item["answers"],
            item.get("options", []),
        )
        return example.first_turns(self.turn_counts[stored]) if stored in self.turn_counts else example

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def _stored(self, index: int) -> int:
        return index if self.kept is None else int(self.kept[index])

    def entry(self, index: int) -> int:
        """Returns the index of the example's image in the split, or of its list of images."""
        return self.split.image_of(self._stored(index)) if self.has_questions else self._stored(index)

    def identity(self, index: int) -> Record:
        """Returns the fields by which `purestep score` knows the example's prediction."""
        entry, stored = self.entry(index), self._stored(index)
        if not self.has_questions:
            return {"image_id": self.split.id(entry)}
        item, number = self.split.item(stored), stored - int(self.split.item_indices(entry).start)
        return {"question_id": question_id(self.split.id(entry), number, item), "_type": item.get("type")}

    def columns(self, index: int) -> Record:
        """Returns what reward functions get of an example, besides its prompt and its references."""
        if not self.has_questions:
            return self.split.image_columns(self.entry(index))
        item, example = self.split.item(self._stored(index)), self[index]
        answer = max(example.references, key=example.references.count, default=None)
        derived = {"question": item["question"], "answer": answer, "answer_options": example.options}
        return derived | self.split.columns(self._stored(index))

    def picture(self, example: Example) -> np.ndarray | None:
        return (
            centre_crop(self.split.images, example.images[0], _PICTURE_SIDE, 1.0) if example.images else None
        )


def open_images(images: Images, example: Example) -> list[Image.Image]:
    return [images.open(index, FULL_SIZE) for index in example.images]


def require_readable(chat: Chat, examples: Examples) -> None:
    """Raises for the first example that the model can't take, so that no later step does."""
    outlines = set()
    for example in examples:
        turns, template = example.conversation.outline()
        outline = (*((x["role"], repr(x["content"]), *sorted(x)) for x in turns), *template)
        if outline not in outlines:
            outlines.add(outline)
            with example.named_in_errors():
                chat.require_readable(example.conversation)
