"""Reads plain text, cuts it into passages, and divides those into splits."""

from collections.abc import Iterator
from pathlib import Path

from purestep.data.dataset import Data
from purestep.data.hold_out import hold_out, list_splits_to_hold_out
from purestep.data.images.file_search import files_below
from purestep.data.scenes.scenes import describe, make_scene
from purestep.data.tables.reading_settings import SPLITS
from purestep.utils.errors import require
from purestep.utils.files import read_text
from purestep.utils.packed_strings import PackedStrings


def read_corpus(path: Path | None, words: int, data: Data) -> dict[str, PackedStrings]:
    """Returns the passages of each split that isn't empty.

    Files that are named for a split are that split. Otherwise the end of the text is held out in one stretch,
    so that a passage's neighbours aren't in another split. No copy of a held-out passage is trained on.

    Args:
        path: a text file, a folder of them, or None for stories about the built-in scenes.
        words: how many consecutive words make a passage.
        data: has the encoding, the names of the splits, and the share to hold out.

    Example:
        >>> list(read_corpus(None, 20, Data(scenes=(4, 2, 0))))
        ['train', 'val']
    """
    if path is None:
        stories = {}
        for split, size in zip(SPLITS, data.scenes, strict=True):
            if size:
                stories[split] = PackedStrings(_tell_story(split, index, words) for index in range(size))
        return stories

    passages: dict[str, list[str]] = {split: [] for split in SPLITS}
    for file, split in _list_text_files(path, data).items():
        passages[split] += _cut_into_passages(read_text(file, data.encoding), words)

    # The passages are taken from the end, first for test, so that the text runs from train over val to test.
    train = passages["train"]
    splits = list_splits_to_hold_out([split for split in ("val", "test") if passages[split]])
    for split, indices in hold_out(len(train), splits[::-1], data.held_out).items():
        passages[split] = [train[-1 - index] for index in reversed(indices)]
    held_out = {*passages["val"], *passages["test"]}
    passages["train"] = [passage for passage in train if passage not in held_out]
    require(
        len(passages["train"]) > 1,
        f"{path} is too short to train on passages of {words} words, other than those held out.",
    )
    return {split: PackedStrings(texts) for split, texts in passages.items() if texts}


def _list_text_files(path: Path, data: Data) -> dict[Path, str]:
    """Returns each file with its split. All are train, unless each of several is named for a split."""
    require(path.exists(), f"{path} doesn't exist.")
    files = [Path(file) for file in files_below(path, (".txt", ".txt.gz"))] if path.is_dir() else [path]
    require(files, f"{path} holds no .txt file.")
    settings = data.reading_settings()
    splits_by_file = {}
    for file in files:
        split = settings.split_in_name(file.name)
        if split is None or len(files) == 1:
            return dict.fromkeys(files, "train")
        splits_by_file[file] = split
    return splits_by_file


def _cut_into_passages(text: str, words: int) -> Iterator[str]:
    waiting_words: list[str] = []
    for line in text.split("\n"):
        waiting_words += line.split()
        end = len(waiting_words) - len(waiting_words) % words
        for start in range(0, end, words):
            yield " ".join(waiting_words[start : start + words])
        del waiting_words[:end]


def _tell_story(split: str, index: int, words: int) -> str:
    sentences = describe(make_scene(f"story {split}", index))
    return " ".join(" then ".join(sentences).split()[:words])
