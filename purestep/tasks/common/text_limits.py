"""Sizes a model's texts from the data, and refuses by name those that it can't take whole."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from purestep.data.images.augmentation import mirror_item
from purestep.data.packed_split import Split
from purestep.data.tables.reading_settings import SPLITS
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.interface import Query, Setup, Stage
from purestep.utils.errors import UserError, list_some
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.progress import Progress

log = logging.getLogger("purestep")

# Attention needs memory by the square of a text's length, so one stray text mustn't size the model.
CEILING = 2048
# A fork takes every asset that belongs with any weights, and needs this one to keep its origin's shapes.
# No tensor has such a name, so a run that starts from the weights alone measures its own data.
_WITH_A_FORK = "(fork)"


class Lengths(NamedTuple):
    """The lengths of a group of texts.

    Attributes:
        title: what a message calls the group, such as "val captions".
        tokens: the number of tokens in each text.
        name: takes a text's index, and returns what a message calls that text.
    """

    title: str
    tokens: Sequence[int] | np.ndarray
    name: Callable[[int], str]


@dataclass(frozen=True)
class TextLimit:
    """How long a model's texts may be, in tokens.

    Attributes:
        setting: the name of the setting that cuts texts, such as "Text.max_length".
        longest: that setting's value if it `cuts`, and otherwise the longest text of the run's data.
        most: the longest text that the model takes.
        cuts: whether the user has bound the setting. Otherwise a text above `most` is refused.
        can_grow: whether a larger value of the setting would let the model take more than `most`.
        advised: the value of the setting that a refusal advises for cutting, if that isn't `most`.
    """

    setting: str
    longest: int
    most: int
    cuts: bool = False
    can_grow: bool = False
    advised: int | None = None

    def check(self, *groups: Lengths) -> None:
        """Refuses the texts in `groups` that are too long or, if the user cuts them, logs their number."""
        for title, tokens, name in groups:
            too_long = np.flatnonzero(np.asarray(tokens) > self.most).tolist()
            if not too_long:
                continue
            share = f"{len(too_long):,} of the {len(tokens):,} {title}"
            if self.cuts:
                log.info(f"{self.setting}={self.most} cuts {share}.")
                continue
            too_long.sort(key=lambda index: -tokens[index])
            lines = list_some([f"{name(index)} has {tokens[index]:,}." for index in too_long])
            remedy = f"Shorten them, or bind {self.setting}={self.advised or self.most} to cut them."
            if self.can_grow:
                remedy += f" If the memory suffices, {self.setting}={max(tokens)} takes them whole."
            raise UserError(f"{share} are longer than the limit of {self.most:,} tokens:{lines}\n{remedy}")

    def padded_length(self, stage: Stage, longest_in_batch: int) -> int:
        """Returns the length to which a `stage` pads a batch whose longest text has `longest_in_batch`."""
        # A prediction's texts may be longer than those of the run's data.
        return stage.padded_length(longest_in_batch, max(self.longest, longest_in_batch))


def find_limit(
    setup: Setup,
    setting: str,
    max_length: int | None,
    measure: Callable[[], Iterable[Lengths]],
    positions: int | None = None,
) -> TextLimit:
    """Returns the limit that the user has bound as `max_length`, or else one that fits the data.

    Args:
        setup: what the driver gives the task.
        setting: the name of `max_length` in gin, such as "Text.max_length".
        max_length: the number of tokens that texts are cut to, or None to keep them whole.
        measure: returns the lengths in all splits. The run keeps the longest, since a prediction has no data.
        positions: the most tokens that the model can take, unless it is built to fit.
    """
    if max_length is not None:
        return TextLimit(setting, max_length, max_length, cuts=True)
    most = min(positions or CEILING, CEILING)

    def measure_longest() -> bytes:
        groups = list(measure())
        longest = max((int(np.max(group.tokens, initial=1)) for group in groups), default=1)
        TextLimit(setting, longest, most, can_grow=not positions or longest <= positions).check(*groups)
        return b"%d" % longest

    longest = setup.assets.get(f"longest_text_{setup.stage.name}.txt", measure_longest, _WITH_A_FORK)
    return TextLimit(setting, int(longest), most)


def measure_texts(texts: Sequence[str] | PackedStrings, count_tokens: Callable[[str], int]) -> Lengths:
    """Returns the lengths by `count_tokens` of `texts` that have no other name than their first words."""
    return Lengths("texts", list(map(count_tokens, texts)), lambda index: quote_start(texts[index]))


def quote_start(text: str) -> str:
    """Returns the first 40 characters of `text` in quotes, for a message."""
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def measure_query(query: Query, items: Sequence[Any], count_tokens: Callable[[Any], int]) -> Lengths:
    """Returns the lengths of a prediction's texts.

    Args:
        query: what `predict` was given.
        items: the item that the task has made of each of the query's texts.
        count_tokens: returns the number of tokens that the model reads for an item.
    """
    return Lengths("texts", list(map(count_tokens, items)), lambda index: quote_start(query.texts[index]))


def measure_splits(
    dataset: Dataset, count_tokens: Callable[[Any], int], names: Sequence[str] = SPLITS
) -> list[Lengths]:
    """Returns the lengths of the items in each split. A stage measures a split only once.

    Args:
        dataset: has the splits.
        count_tokens: returns the number of tokens that the model reads for an item.
        names: the splits to measure. Those that the data lacks are left out.
    """
    setup = dataset.setup

    def count_either_way(item: Any) -> int:
        # The words for left and right may differ in their number of tokens.
        mirrored = mirror_item(item)
        if mirrored == item:
            return count_tokens(item)
        return max(count_tokens(item), count_tokens(mirrored))

    def measure(name: str, split: Split) -> Lengths:
        count = count_either_way if name == "train" and dataset.flips() else count_tokens
        title = f"{name} {dataset.kind.name}"
        tokens = np.empty(split.item_count(), np.int32)
        with Progress(f"measuring the {title}", len(tokens), "texts") as progress:
            for index, item in enumerate(split.all_items()):
                tokens[index] = count(item)
                progress.advance()
        return Lengths(title, tokens, lambda index: f"One for {split.names[split.image_of(index)]}")

    groups = []
    for name in names:
        if split := dataset.split(name):
            groups.append(setup.memoize(("lengths", setup.stage.name, name), partial(measure, name, split)))
    return groups
