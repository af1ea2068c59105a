"""What Gapped Text and extractive question answering share: an encoder on two texts, and epoch files.

Shapes: B examples, T tokens.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from purestep.core.keys import derive_seed
from purestep.core.shards import shard_rows
from purestep.data.order import Draw, Visit
from purestep.data.text.vocabulary import Vocabulary
from purestep.tasks.common.terms import padded
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.interface import Setup


def add_gap_token_(encoder: Any, vocabulary: Vocabulary) -> None:
    """The gap is a new token, after all the others."""
    encoder.resize_token_embeddings(max(vocabulary.size + 1, encoder.config.vocab_size), mean_resizing=False)


def pair_batch(
    setup: Setup, rows: Sequence[list[int]], vocabulary: Vocabulary, limit: TextLimit
) -> dict[str, Tensor]:
    """`tokens`, `segments` and `visible` [B, T]."""
    first_segments = [[0] * (row.index(vocabulary.sep) + 1) for row in rows]
    length = limit.padded_length(setup.stage, max(map(len, rows)))
    return {
        "tokens": padded(rows, vocabulary.pad, length),
        "segments": padded(first_segments, vocabulary.second_segment, length),
        "visible": padded([[1] * len(row) for row in rows], 0, length),
    }


def encoder_inputs(encoder: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    inputs = {"input_ids": batch["tokens"], "attention_mask": batch["visible"]}
    # BERT was pretrained to tell two texts apart by these. DistilBERT takes none.
    if getattr(encoder.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = batch["segments"]
    return inputs


class EpochFiles:
    """Epochs take the training files in turn, each in an order of its own."""

    def __init__(self, setup: Setup, sizes: Sequence[int]) -> None:
        self._setup, self._sizes, self._starts = setup, sizes, [0, *accumulate(sizes)]

    def visits(self, step: int, shard: int) -> list[tuple[int, Visit]]:
        """For each row of a shard: its file, and the visit to an example of that file."""
        batch_size = self._setup.stage.batch_size
        rows = shard_rows(batch_size, shard, self._setup.shards)
        return [self._visit(step * batch_size + row) for row in rows]

    def _visit(self, position: int) -> tuple[int, Visit]:
        cycle, index = divmod(position, self._starts[-1])
        file = int(np.searchsorted(self._starts, index, "right")) - 1
        seed = derive_seed(self._setup.seed, self._setup.stage.name, cycle, file)
        offset = index - self._starts[file]
        return file, Draw(seed, range(offset, offset + 1)).visits(self._sizes[file])[0]

    def number(self, file: int, example: int) -> int:
        """It counts through the examples of all files."""
        return self._starts[file] + example

    def name(self, number: int) -> str:
        """The name of an example's file among the task's sources."""
        return f"train/{np.searchsorted(self._starts, number, 'right')}"
