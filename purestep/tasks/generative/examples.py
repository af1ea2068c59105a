"""A split's captions, questions or conversations, each as a conversation with its references."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from purestep.data.formats.question_formats import question_id
from purestep.data.formats.turns import Turn, count_images, is_trained, make_turn, text_of_turn
from purestep.data.images.augmentation import centre_crop
from purestep.data.images.decoding import FULL_SIZE
from purestep.data.images.image_files import Images
from purestep.data.packed_split import Split
from purestep.tasks.generative.chat import Chat
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.interface import Record
from purestep.utils.errors import UserError

QUESTION = "{question}"  # In a prompt, it stands for the data's own text.
_PICTURE_SIDE = 160


@dataclass(frozen=True)
class Example:
    """One conversation of the data.

    Attributes:
        name: what a message calls it, such as its image's name or its row.
        conversation: its turns, with the run's `Wording`.
        images: the indices of its images in the split's.
        references: the right answers to the conversation's last question.
        options: that question's choices, if it has any.
        rejected: in data of preferences, the answer that the one reference was chosen over.
    """

    name: str
    conversation: Conversation
    images: range
    references: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)

    def list_separate_answers(self) -> list[str]:
        """Returns the references that are trained on besides the conversation's own turns."""
        return [] if self.conversation.is_answered() else self.references

    def has_targets(self) -> bool:
        """Returns whether cross-entropy has anything to train on in this example."""
        return bool(self.list_separate_answers()) or any(map(is_trained, self.conversation.turns))

    def get_question(self) -> str:
        """Returns the text of the turn that the references answer."""
        return text_of_turn(self.conversation.without_answer().turns[-1])

    def keep_first_turns(self, count: int) -> "Example":
        """Returns the example with only its first `count` turns. A trained last turn is its reference."""
        turns = self.conversation.turns[:count]
        references = [text_of_turn(turns[-1])] if is_trained(turns[-1]) else []
        images = self.images[: count_images(turns)]
        return Example(self.name, self.conversation._replace(turns=turns), images, references)

    def without_answers(self) -> "Example":
        """Returns the example as a question: without references, and without the assistant's last turn."""
        return replace(
            self, conversation=self.conversation.without_answer(), references=[], options=[], rejected=[]
        )

    @contextmanager
    def name_in_errors(self) -> Iterator[None]:
        """Puts the example's name before the message of any `UserError` within the block."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from error


@dataclass(frozen=True)
class Wording:
    """The words that a run adds to its data.

    Attributes:
        prompt: stands around each of the user's turns, whose text takes the place of `QUESTION` in it.
        system: the text of a first turn, for the conversations that have no system turn of their own.
    """

    prompt: str
    system: str | None

    def apply(self, turns: list[Turn]) -> list[Turn]:
        """Returns the `turns` with these words added."""
        worded = [self._wrap_in_prompt(turn) if turn["role"] == "user" else turn for turn in turns]
        if self.system and turns[0]["role"] != "system":
            return [make_turn("system", self.system), *worded]
        return worded

    def _wrap_in_prompt(self, turn: Turn) -> Turn:
        if self.prompt == QUESTION:
            return turn
        parts = list(turn["content"])
        text_indices = [index for index, part in enumerate(parts) if part["type"] == "text"]
        if not text_indices:
            return turn | {"content": [*parts, {"type": "text", "text": self.prompt.replace(QUESTION, "")}]}
        before, _, after = self.prompt.partition(QUESTION)
        first, last = text_indices[0], text_indices[-1]
        parts[first] = {"type": "text", "text": before + parts[first]["text"]}
        after = after.replace(QUESTION, text_of_turn(turn))  # A prompt may repeat the question.
        parts[last] = {"type": "text", "text": parts[last]["text"] + after}
        return turn | {"content": parts}


@dataclass(frozen=True)
class Examples:
    """A split as a sequence of `Example`s.

    Attributes:
        split: the data. An entry of it is an image, or a list of images, with its items.
        has_questions: whether each item, a question or a conversation, is an example. Otherwise each entry is
            one, and its items are its captions.
        wording: what the run adds to each conversation.
        kept: the indices in the split of the examples that aren't left out, or None if none is.
        turn_counts: how many turns each example that is cut keeps, by its index in the split.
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
        entry = self.find_entry(index)
        name = self.split.names[entry]
        images = self.split.image_indices(entry)
        if not self.has_questions:
            turns = self.wording.apply([make_turn("user", "", 1)])
            return Example(name, Conversation(turns), images, self.split.items(entry))
        index_in_split = self._find_in_split(index)
        item = self.split.item(index_in_split)
        turns = item["turns"] if item.get("turns") else [make_turn("user", item["question"], 1)]
        example = Example(
            f"{item['row']} ({name})" if "row" in item else name,
            Conversation(self.wording.apply(turns), item.get("template", {})),
            images,
            item["answers"],
            item.get("options", []),
            [item["rejected"]] if "rejected" in item else [],
        )
        if index_in_split in self.turn_counts:
            return example.keep_first_turns(self.turn_counts[index_in_split])
        return example

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def _find_in_split(self, index: int) -> int:
        """Returns the index that an example would have if none were left out."""
        return index if self.kept is None else int(self.kept[index])

    def find_entry(self, index: int) -> int:
        """Returns the index of the split's entry that the example at this `index` belongs to."""
        index_in_split = self._find_in_split(index)
        return self.split.image_of(index_in_split) if self.has_questions else index_in_split

    def identify(self, index: int) -> Record:
        """Returns the fields by which `purestep score` knows the prediction for the example at `index`."""
        entry = self.find_entry(index)
        if not self.has_questions:
            return {"image_id": self.split.id(entry)}
        index_in_split = self._find_in_split(index)
        item = self.split.item(index_in_split)
        number = index_in_split - int(self.split.item_indices(entry).start)  # among the entry's questions
        return {"question_id": question_id(self.split.id(entry), number, item), "_type": item.get("type")}

    def get_columns(self, index: int) -> Record:
        """Returns what reward functions get of the example at `index`, besides its prompt and references."""
        if not self.has_questions:
            return self.split.image_columns(self.find_entry(index))
        index_in_split = self._find_in_split(index)
        example = self[index]
        derived = {
            "question": self.split.item(index_in_split)["question"],
            "answer": max(example.references, key=example.references.count, default=None),
            "answer_options": example.options,
        }
        return derived | self.split.columns(index_in_split)

    def load_picture(self, example: Example) -> np.ndarray | None:
        """Returns a small copy of the `example`'s first image, uint8 [side, side, 3], if it has any."""
        if not example.images:
            return None
        return centre_crop(self.split.images, example.images[0], _PICTURE_SIDE, 1.0)


def open_images(images: Images, example: Example) -> list[Image.Image]:
    """Returns the `example`'s images at their full size, from its split's `images`."""
    return [images.open(index, FULL_SIZE) for index in example.images]


def require_readable(chat: Chat, examples: Examples) -> None:
    """Raises for the first of the `examples` that the `chat` can't take, so that no later step does."""
    checked_outlines = set()
    for example in examples:
        outline = example.conversation.make_outline()
        turns = tuple((turn["role"], repr(turn["content"]), *sorted(turn)) for turn in outline.turns)
        outline_key = (turns, tuple(outline.template))
        if outline_key not in checked_outlines:
            checked_outlines.add(outline_key)
            with example.name_in_errors():
                chat.require_readable(example.conversation)
