"""Word-level CIDEr-D of subword tokens, in tensors, so that the step never leaves its device.

A word is a 64-bit polynomial hash of its bytes, which doesn't depend on how it was cut into pieces.
An n-gram is a hash of its words. 0 stands for no word. The end of a caption counts as a word.

Shapes: B images, K samples, T tokens, R references, L words, V vocabulary.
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
from purestep.utils.errors import require

_END_WORD = b"\xff\xfe"  # No text has these bytes.
_BYTE_BASE = 0x5851F42D4C957F2D
_WORD_BASE = 0x2545F4914F6CDD1D
_COUNT_MASK = (1 << 24) - 1
# For a reference with this many more words than a sample, the length penalty is exactly 0 in float32.
# So it can be cut off there, which matters because memory grows with the square of its length.
OUT_OF_REACH = 100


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
    ends: Tensor  # bool [V]: whether a word ends after it
    powers: Tensor  # int64: of the hash's base, for every offset that a caption can reach

    @staticmethod
    def of(spellings: Sequence[bytes], end: int, max_tokens: int) -> "Spelling":
        spellings = [b" " + _END_WORD if token == end else text for token, text in enumerate(spellings)]
        bare = [text.strip() for text in spellings]
        offsets = range(max(map(len, bare)) * max_tokens + 1)
        return Spelling(
            torch.tensor([_hash(text) for text in bare]),
            torch.tensor([len(text) for text in bare]),
            torch.tensor([text[:1].isspace() for text in spellings]),
            torch.tensor([text[-1:].isspace() for text in spellings]),
            torch.tensor([_wrapped(pow(_BYTE_BASE, offset, 2**64)) for offset in offsets]),
        )

    def words(self, tokens: Tensor) -> Tensor:
        """Tokens [B, K, T], padded with a piece that spells nothing, to words [B, K, T]."""
        sizes = self.sizes.take(tokens)
        starts = sizes.cumsum(-1) - sizes
        breaks = self.breaks.take(tokens) | self.ends.take(tokens).roll(1, -1)
        offsets = starts - (starts * breaks).cummax(-1).values
        slots = (((offsets == 0) & (sizes > 0)).cumsum(-1) - 1).clamp(min=0)
        return torch.zeros_like(tokens).scatter_add(
            -1, slots, self.hashes.take(tokens) * self.powers.take(offsets)
        )


class Frequencies(NamedTuple):
    """In how many training images each n-gram occurs, as a cuckoo hash table: two slots to look in.

    An entry is an n-gram's hash with the count in its low bits. An n-gram of one image weighs as
    much as an unseen one, so it isn't kept.
    """

    table: Tensor  # int64 [a power of two]
    log_images: Tensor  # float32 []

    @staticmethod
    def of(references: Iterable[Sequence[str]]) -> "Frequencies":
        """Counts over each training image's references."""
        groups, per_image = list(references), []
        require(len(groups) <= _COUNT_MASK, f"The reward takes at most {_COUNT_MASK:,} training images.")
        for start in range(0, len(groups), 1000):
            words = hash_references(groups[start : start + 1000]).permute(2, 1, 0)
            grams = np.sort(_ngrams(words).flatten(0, 2).T.numpy())
            per_image.append(grams[(np.diff(grams, prepend=0) != 0) & (grams != 0)])
        grams, images = np.unique(np.concatenate(per_image), return_counts=True)
        grams, images = grams[images > 1], images[images > 1]
        occupants = _insert_all(torch.from_numpy(grams))
        entries = np.append(grams & ~_COUNT_MASK | images, 0)
        return Frequencies(torch.from_numpy(entries[occupants]), torch.tensor(math.log(len(groups))))

    def weigh(self, grams: Tensor) -> Tensor:
        """The squared inverse document frequency of each n-gram, and 0 for none."""
        flat = grams.flatten()
        # The high bits cancel only in the right entry, so any other leaves a number beyond the counts.
        high = flat & ~_COUNT_MASK
        first, second = (
            (self.table.gather(0, slot) ^ high) & (2**63 - 1) for slot in _slots(flat, len(self.table))
        )
        found = torch.minimum(first, second).clamp_(max=_COUNT_MASK + 1) & _COUNT_MASK
        idf = self.log_images - found.float().clamp_(min=1).log_()
        return (idf.square_() * flat.bool()).view(grams.shape)


def _slots(grams: Tensor, size: int) -> tuple[Tensor, Tensor]:
    mixed = grams * _BYTE_BASE
    return (mixed >> 38) & (size - 1), (mixed >> 12) & (size - 1)


def _insert_all(grams: Tensor) -> np.ndarray:
    """For each slot of a table, the index of its n-gram or -1. All homeless ones move in at once."""
    for bits in range((3 * len(grams)).bit_length(), 30):
        slots = torch.stack(_slots(grams, 1 << bits)).numpy()
        occupants, choice = np.full(1 << bits, -1), np.zeros(len(grams), np.int64)
        homeless = np.arange(len(grams))
        for _ in range(500):
            if not len(homeless):
                return occupants
            wanted, winners = np.unique(slots[choice[homeless], homeless], return_index=True)
            evicted, occupants[wanted] = occupants[wanted], homeless[winners]
            homeless = np.append(np.delete(homeless, winners), evicted[evicted >= 0])
            choice[homeless] ^= 1
    raise RuntimeError("The n-grams don't fit a hash table.")


def _ngrams(words: Tensor) -> Tensor:
    """Words [L, ...] to the n-grams that start at each position, [4, L, ...]."""
    grams, present = words.new_zeros(ORDERS, *words.shape), words.bool().long()
    grams[0] = words
    for shift in range(1, ORDERS):
        longer = torch.add(words[shift:], grams[shift - 1, :-shift], alpha=_WORD_BASE)
        grams[shift, :-shift] = longer.mul_(present[shift:])
    return grams


def _occurrences(words: Tensor, others: Tensor) -> Tensor:
    """How often the n-gram at each position of `words` [T, ...] occurs in `others` [L, ...]: [4, T, ...].

    Comparing words once serves all four orders: a longer match is a run along a diagonal.
    """
    # With the pairs as one long last dimension, every kernel vectorises.
    pairs = torch.broadcast_shapes(words.shape[1:], others.shape[1:])
    left, right = (each.expand(len(each), *pairs).flatten(1) for each in (words, others))
    same = (left[:, None] == right).view(torch.uint8)
    counts, run = same.new_zeros(ORDERS, *left.shape, dtype=torch.float32), same
    for shift in range(ORDERS):
        run = run[:-1, :-1] & same[shift:, shift:] if shift else same
        counts[shift, : len(run)] = run.sum(1, dtype=torch.uint8 if len(right) < 256 else torch.int64)
    return counts.unflatten(2, pairs)


def cider_reward(samples: Tensor, references: Tensor, frequencies: Frequencies) -> Tensor:
    """CIDEr-D, float32 [B, K], of words [B, K, T] against words [B, R, L]."""
    count, length = samples.shape[1], max(samples.shape[2], references.shape[2])
    padded = [F.pad(words, (0, length - words.shape[2])) for words in (samples, references)]
    words = torch.cat(padded, 1).permute(2, 1, 0).contiguous()  # [L, K + R, B]
    own, theirs = words[: samples.shape[2], :count], words[: references.shape[2], count:]

    # A sum over distinct n-grams is a sum over positions, with each term divided by its n-gram's count.
    weights, repeats = frequencies.weigh(_ngrams(words)), _occurrences(words, words).clamp_(min=1)
    norms = (weights * repeats).sum(1).sqrt_()  # [4, K + R, B]
    own_weights, own_repeats = (each[:, : len(own), None, :count] for each in (weights, repeats))
    times = _occurrences(own[:, None], theirs[:, :, None])  # [4, T, R, K, B]
    overlap = torch.minimum(own_repeats, times).mul_(times).mul_(own_weights / own_repeats).sum(1)
    similarity = (overlap / (norms[:, None, :count] * norms[:, count:, None]).clamp_(min=1e-30)).mean(0)

    lengths = words.bool().sum(0)
    gap = (lengths[None, :count] - lengths[count:, None]).float()
    penalty = torch.exp(gap.square_() / (-2 * SIGMA**2))
    return (10 * (similarity * penalty).sum(0) / lengths[count:].bool().sum(0)).T
