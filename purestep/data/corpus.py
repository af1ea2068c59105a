"""Plain text, cut into passages and divided into splits."""

from collections.abc import Iterator
from pathlib import Path

from purestep.data.dataset import Data
from purestep.data.formats.entries import SPLITS
from purestep.data.images.finding import files_below
from purestep.data.scenes.scenes import describe, make_scene
from purestep.utils.errors import require
from purestep.utils.files import read_text
from purestep.utils.strings import Strings


def read_corpus(path: Path | None, words: int, data: Data) -> dict[str, Strings]:
    """Passages of `words` consecutive words, from a text file, a folder of them, or else about the scenes.

    Files named for a split are that split. Otherwise the end of the text is held out, as one stretch, so
    that a passage's neighbours aren't in another split. No copy of a held-out passage is trained on.
    """
    if path is None:
        sizes = zip(SPLITS, data.scenes, strict=True)
        return {
            name: Strings(_story(name, index, words) for index in range(size)) for name, size in sizes if size
        }
    require(path.exists(), f"{path} doesn't exist.")
    files = [Path(file) for file in files_below(path, (".txt", ".txt.gz"))] if path.is_dir() else [path]
    require(files, f"{path} holds no .txt file.")
    named = [data.stated().split_in_name(file.name) for file in files]
    if len(files) == 1 or None in named:
        named = ["train"] * len(files)
    passages: dict[str, list[str]] = {name: [] for name in SPLITS}
    for file, name in zip(files, named, strict=True):
        passages[str(name)] += _passages(read_text(file, data.encoding), words)
    train = passages["train"]
    count = data.held_out_count(len(train))
    for name in [] if passages["val"] else ["val"] if passages["test"] else ["test", "val"]:
        passages[name], train[-count:] = train[-count:], []
    held_out = {*passages["val"], *passages["test"]}
    train[:] = [passage for passage in train if passage not in held_out]
    require(
        len(train) > 1,
        f"{path} is too short to train on passages of {words} words, other than those held out.",
    )
    return {name: Strings(texts) for name, texts in passages.items() if texts}


def _passages(text: str, words: int) -> Iterator[str]:
    waiting: list[str] = []
    for line in text.split("\n"):
        waiting += line.split()
        whole = len(waiting) - len(waiting) % words
        yield from (" ".join(waiting[start : start + words]) for start in range(0, whole, words))
        del waiting[:whole]


def _story(split: str, index: int, words: int) -> str:
    sentences = describe(make_scene(f"story {split}", index))
    return " ".join(" then ".join(sentences).split()[:words])
