"""Word-level CIDEr-D of subword tokens, in tensors, so that the step never leaves its device.

A word is a 64-bit polynomial hash of its bytes, which doesn't depend on how it was cut into pieces.
An n-gram is a hash of its words. 0 stands for no word. The end of a caption counts as a word.

Shapes: B images, K samples, T tokens, R references, L words, V vocabulary, G known n-grams.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from purestep.scoring.captions import SIGMA
from purestep.scoring.ngrams import ORDERS

_END_WORD = b"\xff\xfe"  # No text has these bytes.
_BYTE_BASE = 0x5851F42D4C957F2D
_WORD_BASE = 0x2545F4914F6CDD1D


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@lru_cache(maxsize=1 << 16)
def _hash(word: bytes) -> int:
    value = 0
    for byte in reversed(word):
        value = _wrapped((value + byte + 1) * _BYTE_BASE)
    return value


def _hash_words(text: str) -> list[int]:
    return [*map(_hash, text.encode().split()), _hash(_END_WORD)]


def hash_references(references: Sequence[Sequence[str]], shape: tuple[int, int] = (0, 0)) -> Tensor:
    """Each image's references as words, int64 [B, R, L], with R and L at least `shape`."""
    hashed = [[_hash_words(text) for text in group] for group in references]
    most, longest = max(map(len, hashed)), max(len(words) for group in hashed for words in group)
    padded = np.zeros((len(hashed), max(most, shape[0]), max(longest, shape[1])), np.int64)
    for image, group in enumerate(hashed):
        for row, words in enumerate(group):
            padded[image, row, : len(words)] = words
    return torch.from_numpy(padded)


class Spelling(NamedTuple):
    """What turns tokens into words."""

    hashes: Tensor  # int64 [V]: each piece without its leading space
    sizes: Tensor  # int64 [V]: in bytes
    breaks: Tensor  # bool [V]: whether a word ends before this piece
    powers: Tensor  # int64: of the hash's base, for every offset that a caption can reach

    @staticmethod
    def of(spellings: Sequence[bytes], end: int, max_tokens: int) -> "Spelling":
        spellings = [b" " + _END_WORD if token == end else text for token, text in enumerate(spellings)]
        bare = [text.lstrip() for text in spellings]
        offsets = range(max(map(len, bare)) * max_tokens + 1)
        return Spelling(
            torch.tensor([_hash(text) for text in bare]),
            torch.tensor([len(text) for text in bare]),
            torch.tensor([text[:1].isspace() for text in spellings]),
            torch.tensor([_wrapped(pow(_BYTE_BASE, offset, 2**64)) for offset in offsets]),
        )

    def words(self, tokens: Tensor) -> Tensor:
        """Tokens [B, K, T], padded with a piece that spells nothing, to words [B, K, T]."""
        sizes = self.sizes.take(tokens)
        starts = sizes.cumsum(-1) - sizes
        offsets = starts - (starts * self.breaks.take(tokens)).cummax(-1).values
        slots = (((offsets == 0) & (sizes > 0)).cumsum(-1) - 1).clamp(min=0)
        return torch.zeros_like(tokens).scatter_add(
            -1, slots, self.hashes.take(tokens) * self.powers.take(offsets)
        )


class Frequencies(NamedTuple):
    """Inverse document frequencies. An n-gram of one image weighs as much as an unseen one: it isn't kept."""

    grams: Tensor  # int64 [G], ascending
    idf: Tensor  # float64 [G + 1]: ln(images / images with this n-gram), and last ln(images)

    @staticmethod
    def count(references: Iterable[Sequence[str]]) -> "Frequencies":
        """Counts over each training image's references."""
        groups, per_image = list(references), []
        for start in range(0, len(groups), 1000):
            grams = _ngrams(hash_references(groups[start : start + 1000])).flatten(1).numpy()
            grams.sort()
            per_image.append(grams[(np.diff(grams, prepend=0) != 0) & (grams != 0)])
        grams, images = np.unique(np.concatenate(per_image), return_counts=True)
        # The largest possible hash is a sentinel that keeps every search inside the table.
        kept = np.append(grams[images > 1], np.iinfo(np.int64).max)
        idf = [math.log(len(groups) / count) for count in [*images[images > 1].tolist(), 1, 1]]
        return Frequencies(torch.from_numpy(kept), torch.tensor(idf, dtype=torch.float64))

    def weigh(self, grams: Tensor) -> Tensor:
        """The squared idf of each n-gram, and 0 for none."""
        places = torch.searchsorted(self.grams, grams)
        idf = self.idf.take(torch.where(self.grams.take(places) == grams, places, len(self.grams)))
        return idf.square() * (grams != 0)


def _ngrams(words: Tensor) -> Tensor:
    """Words [..., L] to the n-grams that start at each place, [..., 4, L]."""
    padded, length = F.pad(words, (0, ORDERS - 1)), words.shape[-1]
    grams = [words]
    for shift in range(1, ORDERS):
        last = padded[..., shift : shift + length]
        grams.append((grams[-1] * _WORD_BASE + last) * (last != 0))
    return torch.stack(grams, -2)


def cider_reward(samples: Tensor, references: Tensor, frequencies: Frequencies) -> Tensor:
    """CIDEr-D, float64 [B, K], of words [B, K, T] against words [B, R, L]."""
    own, theirs = _ngrams(samples), _ngrams(references)
    # An n-gram's j-th occurrence (from 0) adds 2j + 1 to its squared count, and 1 to its clipped
    # count if the reference has it more than j times. That needs no list of distinct n-grams.
    own_earlier, their_earlier = ((g[..., None] == g[..., None, :]).tril(-1).sum(-1) for g in (own, theirs))
    own_weights = frequencies.weigh(own)
    own_norms = (own_weights * (2 * own_earlier + 1)).sum(-1).sqrt()
    their_norms = (frequencies.weigh(theirs) * (2 * their_earlier + 1)).sum(-1).sqrt()

    times = (own[:, :, None, :, :, None] == theirs[:, None, :, :, None, :]).sum(-1)  # [B, K, R, 4, T]
    overlap = (own_weights[:, :, None] * (times * (own_earlier[:, :, None] < times))).sum(-1)
    norms = own_norms[:, :, None] * their_norms[:, None]
    similarity = (overlap / torch.where(norms > 0, norms, 1)).mean(-1)

    own_lengths, their_lengths = ((words != 0).sum(-1) for words in (samples, references))
    gap = (own_lengths[:, :, None] - their_lengths[:, None]).double()
    penalty = torch.exp(-gap.square() / (2 * SIGMA**2))
    return 10 * (similarity * penalty).sum(-1) / (their_lengths > 0).sum(-1, keepdim=True)
