"""What `predict` asks a pretrained model: about images, about a text alone, or a file's conversations."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from purestep.data.formats.question_formats import CAPTION_PROMPT
from purestep.data.formats.turns import make_turn, place_images
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, expand, files_below
from purestep.data.images.loading import ImageFiles, Images
from purestep.data.splits import Data
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.examples import QUESTION, Example, Examples, Wording
from purestep.tasks.generative.vlm import KINDS, Vlm
from purestep.tasks.interface import Query, Record, Setup
from purestep.utils import archives
from purestep.utils.errors import require

_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".tar", ".xlsx")


class Question(NamedTuple):
    """The prediction's record is `identity`, with the model's text under `field`."""

    example: Example
    images: Images
    identity: Record
    field: str = "answer"


def holds_conversations(vlm: Vlm, path: Path) -> bool:
    """Returns whether the path is a table, or a folder or a zip file that is read as `--data` is."""
    if not archives.is_dir(path):
        return path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)
    return vlm.kind == "conversations" and any(files_below(path, _TABLE_SUFFIXES, SEARCH_DEPTH))


def list_questions(vlm: Vlm, setup: Setup, query: Query) -> list[Question]:
    """A `--text` is the question or, for a model that was tuned without any, the whole prompt."""
    wording = vlm.wording() if vlm.has_questions() else Wording(QUESTION, vlm.system)
    if not query.paths:
        require(query.texts, "Give an image, a file of conversations, or a question: --text='What is it?'.")
        conversations = (Conversation(wording.apply([make_turn("user", text)])) for text in query.texts)
        pairs = zip(query.texts, conversations, strict=True)
        return [
            Question(Example(repr(text), x, range(0)), ImageFiles([]), {"text": text}) for text, x in pairs
        ]

    questions: list[Question] = []
    open_files = partial(vlm.data.open_images, cache_dir=setup.cache_dir)
    for path in query.paths:
        if holds_conversations(vlm, path) and not (query.texts and archives.is_dir(path)):
            require(not query.texts, f"{path} holds its own questions, so --text doesn't apply.")
            questions += _read_conversations(vlm, setup, path, wording)
        else:
            advice = "Give the question: --text='What colour is the door?'."
            if vlm.kind == "conversations":
                advice += f" Captions were the answers to {CAPTION_PROMPT!r}"
            require(query.texts or not vlm.has_questions(), advice)
            questions += _ask_about_images(path, query, open_files, wording if query.texts else vlm.wording())
    return questions


def _ask_about_images(
    path: Path, query: Query, open_files: Callable[[list[str]], Images], wording: Wording
) -> Iterator[Question]:
    for file in expand([path], IMAGE_SUFFIXES):
        for text in query.texts or [""]:
            turns = [make_turn("user", text)]
            images = place_images(turns, [file])
            example = Example(file, Conversation(wording.apply(turns)), range(len(images)))
            if query.texts:
                yield Question(example, open_files(images), {"image": file, "text": text})
            else:
                yield Question(example, open_files(images), {"image": file}, "caption")


def _read_conversations(vlm: Vlm, setup: Setup, path: Path, wording: Wording) -> list[Question]:
    """Returns them in the order of the file, each without the assistant's last turn if it ends with one."""
    columns = {"split": "", "desirable": ""}
    data = Data(max_missing=0, split_by="row", columns=columns, image_bits=vlm.data.image_bits)
    splits = data.load(KINDS["conversations"]._replace(is_scored=False), path, setup.cache_dir, whole=True)
    require(splits, f"{path} holds no conversations.")
    examples, questions = Examples(splits["all"], True, wording), []
    for index, example in enumerate(examples):
        item = examples.split.item(index)
        identity = {"conversation": item.get("row", example.name)}
        if "id" in item and not re.search(r"#\d+$", str(item["id"])):  # The row has one of its own.
            identity["question_id"] = item["id"]
        unanswered = Example(example.name, example.conversation.unanswered(), example.images)
        questions.append(Question(unanswered, examples.split.images, identity))
    return sorted(questions, key=lambda x: list(map(int, re.findall(r"\d+", x.identity["conversation"]))))
