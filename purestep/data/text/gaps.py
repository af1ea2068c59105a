"""Gapped Text's examples: cut from passages, or read from files that were generated beforehand."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, list_some, require
from purestep.utils.packed_strings import PackedStrings

GAP = "<gap>"
_COLUMNS = {"fragment": ("fragment",), "passage": ("passage",), "target": ("target_gap", "target")}
_SEPARATOR = "\0"  # between the fields of a packed example


class Gapped(NamedTuple):
    """A passage with gaps, and a fragment that may belong in one of them.

    Attributes:
        fragment: the text to place.
        parts: the passage, which has a gap between each two parts.
        target: the fragment's gap, counted from 1, or 0 if it belongs in none.

    Example:
        >>> Gapped.from_texts("red", "a <gap> circle", target=1)
        Gapped(fragment='red', parts=['a', 'circle'], target=1)
    """

    fragment: str
    parts: Sequence[str]
    target: int

    @staticmethod
    def from_texts(fragment: str, passage: str, target: int = 0) -> "Gapped":
        """Returns the example for `fragment`, its `target`, and a `passage` with `GAP` for each gap."""
        parts = [" ".join(part.split()) for part in passage.split(GAP)]
        return Gapped(" ".join(fragment.split()), parts, target)

    def pack(self) -> str:
        """Returns the example as one string, for `PackedStrings`."""
        return _SEPARATOR.join([str(self.target), self.fragment, *self.parts])

    @staticmethod
    def unpack(text: str) -> "Gapped":
        """Returns the example for which `pack` has given `text`."""
        target, fragment, *parts = text.split(_SEPARATOR)
        return Gapped(fragment, parts, int(target))


def cut_gaps(
    passages: PackedStrings, index: int, gaps: int, lengths: tuple[int, int], rng: np.random.Generator
) -> Gapped:
    """Makes an example by cutting fragments out of a passage, with a word or more on either side of each.

    Each gap is the target equally often, and so is none: then the fragment is from another passage.

    Args:
        passages: all passages of the split.
        index: which of them to cut.
        gaps: the number of gaps.
        lengths: the fewest and the most words of a fragment.
        rng: the generator for this visit of the passage.
    """

    def cut_passage(passage: str) -> tuple[list[str], list[str]]:
        """Returns the parts that are kept, and the fragments between them."""
        words = passage.split()
        sizes = np.ones(2 * gaps + 1, int)  # of kept parts and fragments in turn
        sizes[1::2] = rng.integers(lengths[0], lengths[1] + 1, gaps)
        sizes[::2] += rng.multinomial(max(0, len(words) - sizes.sum()), np.full(gaps + 1, 1 / (gaps + 1)))
        texts = [" ".join(words[end - size : end]) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
        return texts[::2], texts[1::2]

    parts, fragments = cut_passage(passages[index])
    target = int(rng.integers(gaps + 1))
    if target:
        return Gapped(fragments[target - 1], parts, target)
    other_index = (index + int(rng.integers(1, max(2, len(passages))))) % len(passages)
    _, other_fragments = cut_passage(passages[other_index])
    return Gapped(other_fragments[rng.integers(gaps)], parts, 0)


def generated_files(path: Path | None) -> dict[str, list[Path]]:
    """Returns the files of each split if `path` is a folder of epoch_N.jsonl.gz, and otherwise nothing."""
    files = sorted(path.glob("*.jsonl*")) if path and path.is_dir() else []
    epochs = {}
    for file in files:
        if match := re.fullmatch(r"epoch_(\d+)\.jsonl(\.gz)?", file.name):
            epochs[int(match[1])] = file
    if not epochs:
        return {}
    numbers = range(1, len(epochs) + 1)
    require(
        epochs.keys() == set(numbers),
        f"{path}: the epochs must count from 1 with none missing, not {sorted(epochs)}.",
    )
    splits = {"train": [epochs[number] for number in numbers]}
    for split, prefix in (("val", "dev."), ("test", "test.")):
        matching = [file for file in files if file.name.startswith(prefix)]
        if matching:
            splits[split] = matching[:1]
    return splits


def read_generated(path: Path) -> PackedStrings:
    """Returns the packed examples in the file at `path`, or raises a `UserError` that lists the bad rows."""
    examples = []
    faults = []
    for where, row in Table.read(path).rows(_COLUMNS, list(_COLUMNS)):
        if isinstance(row, UserError):
            faults.append(f"{where}: {row}")
        elif not (_is_text(row["fragment"]) and _is_text(row["passage"])):
            faults.append(f"{where}: the fragment and the passage should be text.")
        elif type(row["target"]) is not int or not 0 <= row["target"] <= row["passage"].count(GAP):
            faults.append(f"{where}: target_gap should be from 0 to the number of {GAP} in the passage.")
        else:
            examples.append(Gapped.from_texts(row["fragment"], row["passage"], row["target"]).pack())
    require(not faults, f"{len(faults)} row(s) can't be read:{list_some(faults)}")
    return PackedStrings(examples)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and _SEPARATOR not in value
