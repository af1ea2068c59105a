"""Reads word vectors in GloVe's text format."""

from collections.abc import Container
from pathlib import Path

from purestep.utils.errors import UserError, require


def read_glove(path: Path, words: Container[str], width: int) -> dict[str, list[float]]:
    """The vectors of those `words` that the file has. It may be gigabytes long, and is streamed."""
    require(path.is_file(), f"The word vectors {path} don't exist.")
    found: dict[str, list[float]] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, _, rest = line.partition(" ")
            if word not in words or word in found:
                continue
            try:
                values = [float(cell) for cell in rest.split()]
            except ValueError:  # A few entries are several words long.
                continue
            if len(values) == width:
                found[word] = values
            elif number > 1 or len(values) > 1:  # word2vec's first line gives two sizes.
                raise UserError(
                    f"{path}, line {number} has {len(values)} numbers, but "
                    f"PythiaSizes.embedding_width is {width}."
                )
    require(found, f"{path} has a vector for none of the questions' words. Is it GloVe's text format?")
    return found
