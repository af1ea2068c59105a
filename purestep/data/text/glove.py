"""Reads word vectors in GloVe's text format."""

from collections.abc import Container
from pathlib import Path

from purestep.utils.errors import UserError, require


def read_glove(path: Path, words: Container[str], width: int) -> dict[str, list[float]]:
    """Returns the vectors that a file has for some words.

    Args:
        path: the file. It may be gigabytes long, and is read a line at a time.
        words: the words whose vectors are wanted.
        width: the number of values that each vector must have.
    """
    require(path.is_file(), f"The word vectors {path} don't exist.")
    vectors: dict[str, list[float]] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            word, _, rest = line.partition(" ")
            if word not in words or word in vectors:
                continue
            try:
                values = [float(cell) for cell in rest.split()]
            except ValueError:  # A few entries are several words long.
                continue
            if len(values) == width:
                vectors[word] = values
            elif number > 1 or len(values) > 1:  # word2vec's first line gives two sizes.
                raise UserError(
                    f"{path}, line {number} has {len(values)} numbers, but "
                    f"PythiaSizes.embedding_width is {width}."
                )
    require(vectors, f"{path} has a vector for none of the questions' words. Is it GloVe's text format?")
    return vectors
