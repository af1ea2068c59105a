"""Gapped Text's examples: cut from passages, or read from files that were generated beforehand."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from purestep.data.tables.tables import Table
from purestep.utils.errors import UserError, list_some, require
from purestep.utils.packed_strings import PackedStrings

GAP = "<gap>"
_COLUMNS = {"fragment": ("fragment",), "passage": ("passage",), "target": ("target_gap", "target")}
_PARTS = "\0"


class Gapped(NamedTuple):
    """The passage has a gap between each two `parts`. `target` counts gaps from 1, and 0 is for none."""

    fragment: str
    parts: Sequence[str]
    target: int

    @staticmethod
    def of(fragment: str, passage: str, target: int = 0) -> "Gapped":
        fragment, *parts = (" ".join(text.split()) for text in (fragment, *passage.split(GAP)))
        return Gapped(fragment, parts, target)

    def packed(self) -> str:
        return _PARTS.join([str(self.target), self.fragment, *self.parts])

    @staticmethod
    def unpacked(text: str) -> "Gapped":
        target, fragment, *parts = text.split(_PARTS)
        return Gapped(fragment, parts, int(target))


def cut(
    passages: PackedStrings, index: int, gaps: int, lengths: tuple[int, int], rng: np.random.Generator
) -> Gapped:
    """Cuts fragments of `lengths` words, the least and the most, with a word or more on either side.

    Each gap is the target equally often, and so is none: then the fragment is from another passage.
    """

    def pieces(words: list[str]) -> list[str]:
        """Kept words and fragments in turn."""
        sizes = np.ones(2 * gaps + 1, int)
        sizes[1::2] = rng.integers(lengths[0], lengths[1] + 1, gaps)
        sizes[::2] += rng.multinomial(max(0, len(words) - sizes.sum()), np.full(gaps + 1, 1 / (gaps + 1)))
        return [" ".join(words[end - size : end]) for size, end in zip(sizes, sizes.cumsum(), strict=True)]

    own, target = pieces(passages[index].split()), int(rng.integers(gaps + 1))
    if target:
        return Gapped(own[2 * target - 1], own[::2], target)
    other = (index + int(rng.integers(1, max(2, len(passages))))) % len(passages)
    return Gapped(pieces(passages[other].split())[1 + 2 * rng.integers(gaps)], own[::2], 0)


def generated_files(path: Path | None) -> dict[str, list[Path]]:
    """The files of each split, if `path` is a folder of epoch_N.jsonl.gz. Otherwise nothing."""
    files = sorted(path.glob("*.jsonl*")) if path and path.is_dir() else []
    epochs = {
        int(match[1]): file
        for file in files
        if (match := re.fullmatch(r"epoch_(\d+)\.jsonl(\.gz)?", file.name))
    }
    if not epochs:
        return {}
    numbers = range(1, len(epochs) + 1)
    require(
        epochs.keys() == set(numbers),
        f"{path}: the epochs must count from 1 with none missing, not {sorted(epochs)}.",
    )
    held_out = {
        split: [file for file in files if file.name.startswith(f"{name}.")][:1]
        for split, name in (("val", "dev"), ("test", "test"))
    }
    return {"train": [epochs[number] for number in numbers]} | {
        split: own for split, own in held_out.items() if own
    }


def read_generated(path: Path) -> PackedStrings:
    """Each example, packed."""
    examples, broken = [], []
    for where, row in Table.read(path).rows(_COLUMNS, list(_COLUMNS)):
        if isinstance(row, UserError):
            broken.append(f"{where}: {row}")
        elif not all(
            isinstance(row[name], str) and _PARTS not in row[name] for name in ("fragment", "passage")
        ):
            broken.append(f"{where}: the fragment and the passage should be text.")
        elif type(row["target"]) is not int or not 0 <= row["target"] <= row["passage"].count(GAP):
            broken.append(f"{where}: target_gap should be from 0 to the number of {GAP} in the passage.")
        else:
            examples.append(Gapped.of(row["fragment"], row["passage"], row["target"]).packed())
    require(not broken, f"{len(broken)} row(s) can't be read:{list_some(broken)}")
    return PackedStrings(examples)
