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
from purestep.tasks.common.sequences import pad_rows
from purestep.tasks.common.text_limits import TextLimit
from purestep.tasks.interface import Setup


def add_gap_token_(encoder: Any, vocabulary: Vocabulary) -> None:
    """Makes room in the word table of `encoder` for the gap's token, whose id is `vocabulary.size`."""
    encoder.resize_token_embeddings(max(vocabulary.size + 1, encoder.config.vocab_size), mean_resizing=False)


def pad_text_pairs(
    setup: Setup, rows: Sequence[list[int]], vocabulary: Vocabulary, limit: TextLimit
) -> dict[str, Tensor]:
    """Returns pairs of texts as a batch.

    Args:
        setup: what the driver gives the task. Its stage says how far to pad.
        rows: each pair's tokens, in which the first separator ends the first text.
        vocabulary: has the special tokens.
        limit: how long the model's texts may be.

    Returns:
        "tokens", "segments" (0 for the first text) and "visible" (0 for padding), all int64 [B, T].
    """
    first_segments = [[0] * (row.index(vocabulary.sep) + 1) for row in rows]
    length = limit.padded_length(setup.stage, max(map(len, rows)))
    return {
        "tokens": pad_rows(rows, vocabulary.pad, length),
        "segments": pad_rows(first_segments, vocabulary.second_segment, length),
        "visible": pad_rows([[1] * len(row) for row in rows], 0, length),
    }


def encoder_inputs(encoder: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the keyword arguments of a Hugging Face `encoder` for a `batch` from `pad_text_pairs`."""
    inputs = {"input_ids": batch["tokens"], "attention_mask": batch["visible"]}
    # BERT was pretrained to tell two texts apart by these. DistilBERT takes none.
    if getattr(encoder.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = batch["segments"]
    return inputs


class EpochFiles:
    """The order of examples that lie in several files. Each epoch shuffles one, and they take turns.

    Args:
        setup: what the driver gives the task.
        sizes: the number of examples in each training file.
    """

    def __init__(self, setup: Setup, sizes: Sequence[int]) -> None:
        self._setup = setup
        self._sizes = sizes
        self._starts = [0, *accumulate(sizes)]

    def sample_examples(self, step: int, shard: int) -> list[tuple[int, Visit]]:
        """Returns for each row of this `shard` of this `step` a file's index, and a visit within the file."""
        batch_size = self._setup.stage.batch_size
        rows = shard_rows(batch_size, shard, self._setup.shards)
        return [self._find_visit(step * batch_size + row) for row in rows]

    def _find_visit(self, position: int) -> tuple[int, Visit]:
        cycle, index = divmod(position, self._starts[-1])
        file = int(np.searchsorted(self._starts, index, "right")) - 1
        seed = derive_seed(self._setup.seed, self._setup.stage.name, cycle, file)
        offset = index - self._starts[file]
        return file, Draw(seed, range(offset, offset + 1)).visits(self._sizes[file])[0]

    def overall_index(self, file: int, example: int) -> int:
        """Returns the index of an `example` of a `file` among the examples of all files."""
        return self._starts[file] + example

    def source_name(self, overall_index: int) -> str:
        """Returns the name in `Task.sources` of the file that holds the example at `overall_index`."""
        return f"train/{np.searchsorted(self._starts, overall_index, 'right')}"
