"""Lists what `predict` asks a pretrained model: about images, a text alone, or a file's conversations."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from purestep.data.dataset import Data
from purestep.data.formats.question_formats import CAPTION_PROMPT
from purestep.data.formats.turns import make_turn, place_images
from purestep.data.images.file_search import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below, list_input_files
from purestep.data.images.image_files import ImageFiles, Images
from purestep.tasks.generative.chat_template import Conversation
from purestep.tasks.generative.examples import QUESTION, Example, Examples, Wording
from purestep.tasks.generative.vlm import CHAT_KINDS, KINDS, Vlm
from purestep.tasks.interface import Query, Record, Setup
from purestep.utils import archives
from purestep.utils.errors import require

_TABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".tar", ".xlsx")


class Question(NamedTuple):
    """One thing that the model is asked.

    Attributes:
        example: the unanswered conversation.
        images: those that the example's indices point into.
        identity: the fields of the prediction's record that say what was asked.
        field: the key of the model's text in that record.
    """

    example: Example
    images: Images
    identity: Record
    field: str = "answer"


def holds_conversations(vlm: Vlm, path: Path) -> bool:
    """Returns whether the `path` is a table, or a folder or zip file that the `vlm` reads as it does data."""
    if not archives.is_dir(path):
        return path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)
    return vlm.kind in CHAT_KINDS and any(files_below(path, _TABLE_SUFFIXES, SEARCH_DEPTH))


def list_questions(vlm: Vlm, setup: Setup, query: Query) -> list[Question]:
    """Returns all questions that a call of `predict` asks.

    Args:
        vlm: the settings with which the model was tuned.
        setup: gives the cache's folder.
        query: its paths are images, folders or files of conversations. Each of its texts is a question or,
            for a model that was tuned without questions, the whole prompt.
    """
    wording = vlm.get_wording() if vlm.has_questions() else Wording(QUESTION, vlm.system)
    if not query.paths:
        require(query.texts, "Give an image, a file of conversations, or a question: --text='What is it?'.")
        return [_ask_without_image(text, wording) for text in query.texts]

    questions: list[Question] = []
    for path in query.paths:
        asks_about_folder = query.texts and archives.is_dir(path)
        if holds_conversations(vlm, path) and not asks_about_folder:
            require(not query.texts, f"{path} holds its own questions, so --text doesn't apply.")
            questions += _read_conversations(vlm, setup, path, wording)
        elif query.texts:
            questions += _ask_about_images(vlm, setup, path, query.texts, wording)
        else:
            advice = "Give the question: --text='What colour is the door?'."
            if vlm.kind == "conversations":
                advice += f" Captions were the answers to {CAPTION_PROMPT!r}"
            require(not vlm.has_questions(), advice)
            questions += _ask_for_captions(vlm, setup, path)
    return questions


def _ask_without_image(text: str, wording: Wording) -> Question:
    conversation = Conversation(wording.apply([make_turn("user", text)]))
    return Question(Example(repr(text), conversation, range(0)), ImageFiles([]), {"text": text})


def _ask_about_images(
    vlm: Vlm, setup: Setup, path: Path, texts: Sequence[str], wording: Wording
) -> Iterator[Question]:
    for file in list_input_files([path], IMAGE_SUFFIXES):
        for text in texts:
            example, images = _make_image_example(vlm, setup, file, text, wording)
            yield Question(example, images, {"image": file, "text": text})


def _ask_for_captions(vlm: Vlm, setup: Setup, path: Path) -> Iterator[Question]:
    for file in list_input_files([path], IMAGE_SUFFIXES):
        example, images = _make_image_example(vlm, setup, file, "", vlm.get_wording())
        yield Question(example, images, {"image": file}, "caption")


def _make_image_example(
    vlm: Vlm, setup: Setup, file: str, text: str, wording: Wording
) -> tuple[Example, Images]:
    turns = [make_turn("user", text)]
    files = place_images(turns, [file])
    example = Example(file, Conversation(wording.apply(turns)), range(len(files)))
    return example, vlm.data.open_images(files, cache_dir=setup.cache_dir)


def _read_conversations(vlm: Vlm, setup: Setup, path: Path, wording: Wording) -> list[Question]:
    """Returns a file's conversations in its order, each without the assistant's last turn if it has one."""
    columns = {"split": "", "desirable": ""}
    data = Data(max_missing=0, split_by="row", columns=columns, image_bits=vlm.data.image_bits)
    splits = data.load(KINDS["conversations"]._replace(is_scored=False), path, setup.cache_dir, whole=True)
    require(splits, f"{path} holds no conversations.")
    examples = Examples(splits["all"], has_questions=True, wording=wording)
    questions = []
    for index, example in enumerate(examples):
        item = examples.split.item(index)
        identity = {"conversation": item.get("row", example.name)}
        if "id" in item and not re.search(r"#\d+$", str(item["id"])):  # The row has an id of its own.
            identity["question_id"] = item["id"]
        questions.append(Question(example.without_answers(), examples.split.images, identity))
    return sorted(questions, key=_list_numbers_in_name)


def _list_numbers_in_name(question: Question) -> list[int]:
    """Returns the numbers in the name of a conversation's row, which give its place in the file."""
    return [int(digits) for digits in re.findall(r"\d+", question.identity["conversation"])]
