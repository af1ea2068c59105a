"""N-gram counts of candidates and references, as arrays. BLEU and CIDEr share them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np

ORDERS = 4  # N-grams have from one to so many words.
Words = Sequence[str]


class Counts(NamedTuple):
    """A sparse table with one entry for each distinct n-gram of each sentence.

    The entries are sorted by n-gram and then by sentence. Each array is int64 [entries].

    Attributes:
        sentence: the sentence's index among the candidates, or among all references.
        gram: the n-gram's number.
        times: how often the sentence has that n-gram.
    """

    sentence: np.ndarray
    gram: np.ndarray
    times: np.ndarray


class Order(NamedTuple):
    """The n-grams of one length.

    Attributes:
        candidates: their counts in the candidates.
        references: their counts in the references.
        matched: for each entry of `references`, the entry of `candidates` with the same image and n-gram,
            or -1.
        frequency: for each n-gram, the number of images whose references have it.
    """

    candidates: Counts
    references: Counts
    matched: np.ndarray
    frequency: np.ndarray


class Corpus(NamedTuple):
    """The counts of a set of images, each with one candidate and some references.

    Attributes:
        candidate_lengths: in words, int64 [images].
        reference_lengths: in words, int64 [references].
        image_of: each reference's image, int64 [references], in ascending order.
        orders: the n-grams of each length from 1 to `ORDERS`.
    """

    candidate_lengths: np.ndarray
    reference_lengths: np.ndarray
    image_of: np.ndarray
    orders: list[Order]


def count_ngrams(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> Corpus:
    """Counts the n-grams of the `candidates`, one for each image, and of each image's `references`."""
    # With each candidate just before its references, one sort brings together all that has to be compared.
    sentences: list[Words] = []
    for candidate, group in zip(candidates, references, strict=True):
        sentences += [candidate, *group]
    image_of = np.repeat(np.arange(len(candidates)), [1 + len(group) for group in references])
    is_candidate = _differs_from_previous(image_of)
    lengths = np.array(list(map(len, sentences)))
    # The candidates' words are numbered first. Sums follow these numbers, so others would move their bits.
    numbers = count()
    candidate_words = dict.fromkeys(chain.from_iterable(candidates))
    vocabulary = defaultdict(numbers.__next__, {word: next(numbers) for word in candidate_words})
    words = np.fromiter(map(vocabulary.__getitem__, chain.from_iterable(sentences)), np.int64)
    sentence_of = np.repeat(np.arange(len(sentences)), lengths)
    words_left = np.cumsum(lengths)[sentence_of] - np.arange(len(words))  # in the sentence, from each word on

    orders = []
    gram_at = np.zeros_like(words)  # the number of the last length's n-gram that starts at each word
    for size in range(1, ORDERS + 1):
        starts = np.flatnonzero(words_left >= size)
        keys = gram_at[starts] * len(vocabulary) + words[starts + size - 1]
        ranking = _stable_argsort(keys)
        starts = starts[ranking]
        # Numbering the n-grams anew for each length keeps them exact, where hashes could collide.
        grams = np.cumsum(_differs_from_previous(keys[ranking])) - 1
        gram_at[starts] = grams
        orders.append(_count_order(grams, sentence_of[starts], image_of, is_candidate))
    return Corpus(lengths[is_candidate], lengths[~is_candidate], image_of[~is_candidate], orders)


def _count_order(
    grams: np.ndarray, sentences: np.ndarray, image_of: np.ndarray, is_candidate: np.ndarray
) -> Order:
    """Counts the occurrences of n-grams of one length, which come sorted by n-gram and then by sentence.

    `image_of` and `is_candidate` have an entry for each sentence.
    """
    firsts = np.flatnonzero(_differs_from_previous(grams) | _differs_from_previous(sentences))
    times = np.diff(firsts, append=len(grams))
    grams, sentences = grams[firsts], sentences[firsts]
    images, in_candidate = image_of[sentences], is_candidate[sentences]
    candidate_rows, reference_rows = np.flatnonzero(in_candidate), np.flatnonzero(~in_candidate)
    candidates = Counts(images[candidate_rows], grams[candidate_rows], times[candidate_rows])
    reference_images, reference_grams = images[reference_rows], grams[reference_rows]
    references = Counts(
        sentences[reference_rows] - reference_images - 1, reference_grams, times[reference_rows]
    )

    # Only the last candidate's row before a reference's row can have the same image and n-gram.
    previous = reference_rows - np.arange(len(reference_rows)) - 1
    has_same_image = np.append(candidates.sentence, -1)[previous] == reference_images
    has_same_gram = np.append(candidates.gram, -1)[previous] == reference_grams
    matched = np.where(has_same_image & has_same_gram, previous, -1)

    is_new_pair = _differs_from_previous(reference_grams) | _differs_from_previous(reference_images)
    frequency = np.bincount(reference_grams[is_new_pair], minlength=grams.max(initial=0) + 1)
    return Order(candidates, references, matched, frequency)


def _differs_from_previous(values: np.ndarray) -> np.ndarray:
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _stable_argsort(keys: np.ndarray) -> np.ndarray:
    """Returns the indices that sort integers of at least 0, and keep equal ones in their order."""
    index_bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + index_bits > 63:
        return np.argsort(keys, kind="stable")
    # NumPy sorts values several times as fast as indices, so each index goes into its key's low bits.
    return np.sort((keys << index_bits) | np.arange(len(keys))) & ((1 << index_bits) - 1)
