"""Word-level CIDEr-D of subword tokens, in tensors, so that SCST's step never leaves its device.

A word is a 64-bit polynomial hash of its bytes, which doesn't depend on how it was cut into pieces.
An n-gram is a hash of its words. 0 stands for no word. The end of a caption counts as a word.

Shapes: B images, K samples, T tokens or words of a sample, R references, L words of a reference,
V vocabulary. The 4 in a shape is for the lengths of n-grams.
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
_IMAGES_AT_ONCE = 1000  # while counting n-grams
# For a reference with this many more words than a sample, the length penalty is exactly 0 in float32.
# So it can be cut off there, which matters because memory grows with the square of its length.
OUT_OF_REACH = 100


def _wrap_to_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@lru_cache(maxsize=1 << 16)
def _hash_word(word: bytes) -> int:
    value = 0
    for byte in reversed(word):
        value = _wrap_to_int64((value + byte + 1) * _BYTE_BASE)
    return value


def _hash_words(text: str) -> list[int]:
    return [*map(_hash_word, text.encode().split()), _hash_word(_END_WORD)]


def hash_references(references: Sequence[Sequence[str]], shape: tuple[int, int] = (0, 0)) -> Tensor:
    """Returns the words of each image's references, int64 [B, R, L], padded with 0.

    Args:
        references: each image's texts, whose words are separated by spaces.
        shape: the least R and L.
    """
    hashed = [[_hash_words(text) for text in group] for group in references]
    most = max(map(len, hashed))
    longest = max(len(words) for group in hashed for words in group)
    padded = np.zeros((len(hashed), max(most, shape[0]), max(longest, shape[1])), np.int64)
    for image, group in enumerate(hashed):
        for row, words in enumerate(group):
            padded[image, row, : len(words)] = words
    return torch.from_numpy(padded)


class Spelling(NamedTuple):
    """The tables that turn a tokenizer's tokens into words.

    Attributes:
        hashes: int64 [V], the hash of each piece without the spaces around it.
        sizes: int64 [V], its number of bytes.
        breaks: bool [V], True if a word ends before this piece.
        ends: bool [V], True if a word ends after it.
        powers: int64, those of the hash's base, for every offset in bytes that a caption can reach.
    """

    hashes: Tensor
    sizes: Tensor
    breaks: Tensor
    ends: Tensor
    powers: Tensor

    @staticmethod
    def of(spellings: Sequence[bytes], end: int, max_tokens: int) -> "Spelling":
        """Returns the tables for a tokenizer.

        Args:
            spellings: each token's bytes, with any space that it stands for.
            end: the id of the token that ends a caption.
            max_tokens: the greatest T.
        """
        spellings = [b" " + _END_WORD if token == end else text for token, text in enumerate(spellings)]
        bare = [text.strip() for text in spellings]
        offsets = range(max(map(len, bare)) * max_tokens + 1)
        return Spelling(
            torch.tensor([_hash_word(text) for text in bare]),
            torch.tensor([len(text) for text in bare]),
            torch.tensor([text[:1].isspace() for text in spellings]),
            torch.tensor([text[-1:].isspace() for text in spellings]),
            torch.tensor([_wrap_to_int64(pow(_BYTE_BASE, offset, 2**64)) for offset in offsets]),
        )

    def words(self, tokens: Tensor) -> Tensor:
        """Returns words, int64 [B, K, T], for `tokens` [B, K, T] whose padding is a piece without bytes."""
        sizes = self.sizes.take(tokens)
        starts = sizes.cumsum(-1) - sizes  # each piece's offset in its caption
        breaks = self.breaks.take(tokens) | self.ends.take(tokens).roll(1, -1)
        offsets = starts - (starts * breaks).cummax(-1).values  # each piece's offset in its word
        word_indices = (((offsets == 0) & (sizes > 0)).cumsum(-1) - 1).clamp(min=0)
        return torch.zeros_like(tokens).scatter_add(
            -1, word_indices, self.hashes.take(tokens) * self.powers.take(offsets)
        )


class Frequencies(NamedTuple):
    """The number of training images in which each n-gram occurs, as a cuckoo hash table.

    An n-gram lies in one of two slots. An n-gram of only one image weighs as much as an unseen one, so it
    isn't kept.

    Attributes:
        table: int64 [a power of two]. An entry is an n-gram's hash, with its count in the low bits.
        log_images: float32 [], the logarithm of the number of images.
    """

    table: Tensor
    log_images: Tensor

    @staticmethod
    def of(references: Iterable[Sequence[str]]) -> "Frequencies":
        """Returns the frequencies of the n-grams in each training image's `references`."""
        groups = list(references)
        require(len(groups) <= _COUNT_MASK, f"The reward takes at most {_COUNT_MASK:,} training images.")
        distinct_per_image = []
        for start in range(0, len(groups), _IMAGES_AT_ONCE):
            words = hash_references(groups[start : start + _IMAGES_AT_ONCE]).permute(2, 1, 0)
            grams = np.sort(_hash_ngrams(words).flatten(0, 2).T.numpy())
            distinct_per_image.append(grams[(np.diff(grams, prepend=0) != 0) & (grams != 0)])
        grams, images = np.unique(np.concatenate(distinct_per_image), return_counts=True)
        grams, images = grams[images > 1], images[images > 1]
        occupants = _assign_slots(torch.from_numpy(grams))
        entries = np.append((grams & ~_COUNT_MASK) | images, 0)  # An empty slot's -1 picks the 0.
        return Frequencies(torch.from_numpy(entries[occupants]), torch.tensor(math.log(len(groups))))

    def weigh(self, grams: Tensor) -> Tensor:
        """Returns the squared inverse document frequency, float32, of the int64 `grams`, and 0 for a 0."""
        flat = grams.flatten()
        # The high bits cancel only in the right entry, so any other leaves a number beyond the counts.
        high = flat & ~_COUNT_MASK
        first, second = (
            (self.table.gather(0, slot) ^ high) & (2**63 - 1) for slot in _find_slots(flat, len(self.table))
        )
        counts = torch.minimum(first, second).clamp_(max=_COUNT_MASK + 1) & _COUNT_MASK
        idf = self.log_images - counts.float().clamp_(min=1).log_()
        return (idf.square_() * flat.bool()).view(grams.shape)


def _find_slots(grams: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Returns the two slots in which each n-gram may lie, in a table of this size."""
    mixed = grams * _BYTE_BASE
    return (mixed >> 38) & (size - 1), (mixed >> 12) & (size - 1)


def _assign_slots(grams: Tensor) -> np.ndarray:
    """Returns, for each slot of a table that is large enough, the index of its n-gram or -1.

    In each round all n-grams without a slot move in at once. Those that lose, or are evicted, try their
    other slot in the next round.
    """
    for bits in range((3 * len(grams)).bit_length(), 30):
        slots = torch.stack(_find_slots(grams, 1 << bits)).numpy()
        occupants = np.full(1 << bits, -1)
        choice = np.zeros(len(grams), np.int64)  # which of its two slots each n-gram tries
        homeless = np.arange(len(grams))
        for _ in range(500):
            if not len(homeless):
                return occupants
            wanted, winners = np.unique(slots[choice[homeless], homeless], return_index=True)
            evicted = occupants[wanted]
            occupants[wanted] = homeless[winners]
            homeless = np.append(np.delete(homeless, winners), evicted[evicted >= 0])
            choice[homeless] ^= 1
    raise RuntimeError("The n-grams don't fit a hash table.")


def _hash_ngrams(words: Tensor) -> Tensor:
    """Returns the n-grams that start at each position of `words` [L, ...], as int64 [4, L, ...]."""
    grams = words.new_zeros(ORDERS, *words.shape)
    present = words.bool().long()
    grams[0] = words
    for shift in range(1, ORDERS):
        longer = torch.add(words[shift:], grams[shift - 1, :-shift], alpha=_WORD_BASE)
        grams[shift, :-shift] = longer.mul_(present[shift:])
    return grams


def _count_occurrences(words: Tensor, others: Tensor) -> Tensor:
    """Returns how often the n-gram at each position of `words` [T, ...] occurs in `others` [L, ...].

    The result is float32 [4, T, ...]. Comparing words once serves all four orders: a longer match is a run
    along a diagonal.
    """
    # With the pairs as one long last dimension, every kernel vectorises.
    pairs = torch.broadcast_shapes(words.shape[1:], others.shape[1:])
    left, right = (x.expand(len(x), *pairs).flatten(1) for x in (words, others))
    same = (left[:, None] == right).to(torch.uint8)  # torch 2.11 can't compile a view of bools as bytes.
    counts = same.new_zeros(ORDERS, *left.shape, dtype=torch.float32)
    count_dtype = torch.uint8 if len(right) < 256 else torch.int64
    run = same
    for shift in range(ORDERS):
        if shift:
            run = run[:-1, :-1] & same[shift:, shift:]
        counts[shift, : len(run)] = run.sum(1, dtype=count_dtype)
    return counts.unflatten(2, pairs)


def cider_reward(samples: Tensor, references: Tensor, frequencies: Frequencies) -> Tensor:
    """Returns each sample's CIDEr-D, float32 [B, K].

    Args:
        samples: words, int64 [B, K, T], from `Spelling.words` or `hash_references`.
        references: words, int64 [B, R, L], from `hash_references`.
        frequencies: those of the training images.

    Example:
        >>> references = [["a red dog runs"], ["one blue cat sits"]]
        >>> samples = hash_references([["a red dog runs"], ["a red dog runs"]])
        >>> rewards = cider_reward(samples, hash_references(references), Frequencies.of(references))
        >>> rewards.round().tolist()
        [[10.0], [0.0]]
    """
    count = samples.shape[1]
    length = max(samples.shape[2], references.shape[2])
    padded = [F.pad(words, (0, length - words.shape[2])) for words in (samples, references)]
    words = torch.cat(padded, 1).permute(2, 1, 0).contiguous()  # [length, K + R, B]
    sample_words = words[: samples.shape[2], :count]
    reference_words = words[: references.shape[2], count:]

    # A sum over distinct n-grams is a sum over positions, with each term divided by its n-gram's count.
    weights = frequencies.weigh(_hash_ngrams(words))
    repeats = _count_occurrences(words, words).clamp_(min=1)
    norms = (weights * repeats).sum(1).sqrt_()  # [4, K + R, B]
    sample_weights, sample_repeats = (x[:, : len(sample_words), None, :count] for x in (weights, repeats))
    times = _count_occurrences(sample_words[:, None], reference_words[:, :, None])  # [4, T, R, K, B]
    overlap = torch.minimum(sample_repeats, times).mul_(times).mul_(sample_weights / sample_repeats).sum(1)
    similarity = (overlap / (norms[:, None, :count] * norms[:, count:, None]).clamp_(min=1e-30)).mean(0)

    lengths = words.bool().sum(0)
    gap = (lengths[None, :count] - lengths[count:, None]).float()
    penalty = torch.exp(gap.square_() / (-2 * SIGMA**2))
    return (10 * (similarity * penalty).sum(0) / lengths[count:].bool().sum(0)).T
