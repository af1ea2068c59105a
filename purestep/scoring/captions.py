"""CIDEr-D, BLEU and ROUGE-L, with the values and the scale of pycocoevalcap."""

import math
from collections.abc import Sequence

import numpy as np

from purestep.scoring.ngrams import ORDERS, Corpus, Words, count_ngrams
from purestep.scoring.ptb_tokenizer import words_of

SIGMA = 6.0
_ROUGE_BETA = 1.2


def score_captions(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> dict[str, float]:
    """Corpus scores of one caption per image. `tokenized` text is only split at spaces."""
    statistics = caption_statistics(candidates, references, tokenized)
    return corpus_scores(statistics.mean(0), len(candidates))


def caption_statistics(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> np.ndarray:
    """[images, 12]: CIDEr-D, ROUGE-L, and BLEU's counts. The corpus scores follow from their means."""
    own = [words_of(caption, tokenized) for caption in candidates]
    theirs = [[words_of(caption, tokenized) for caption in group] for group in references]
    corpus = count_ngrams(own, theirs)
    rouges = [rouge_l(*pair) for pair in zip(own, theirs, strict=True)]
    return np.stack([cider_d(corpus), rouges, *bleu_counts(corpus)], 1)


def corpus_scores(means: np.ndarray, images: int) -> dict[str, float]:
    counts = (means[2:] * images).round().tolist()
    bleus = {f"bleu{size}": value for size, value in enumerate(bleu(*counts), 1)}
    return {"cider": float(means[0]), **bleus, "rouge_l": float(means[1])}


def cider_d(corpus: Corpus) -> np.ndarray:
    """Each image's score, [images]. Document frequencies come from these references."""
    images, image_of = len(corpus.candidate_lengths), corpus.image_of
    similarity = np.zeros(len(image_of))
    for own, theirs, matched, frequency in corpus.orders:
        idf = np.log(images / np.maximum(frequency, 1))
        own_weights, their_weights = own.times * idf[own.gram], theirs.times * idf[theirs.gram]
        overlap = np.minimum(np.append(own_weights, 0)[matched], their_weights) * their_weights
        norms = np.sqrt(
            np.bincount(own.sentence, own_weights**2, images)[image_of]
            * np.bincount(theirs.sentence, their_weights**2, len(image_of))
        )
        similarity += np.bincount(theirs.sentence, overlap, len(image_of)) / np.where(norms > 0, norms, 1)
    gap = corpus.candidate_lengths[image_of] - corpus.reference_lengths
    similarity *= np.exp(-(gap**2) / (2 * SIGMA**2))
    return 10 / ORDERS * np.bincount(image_of, similarity, images) / np.bincount(image_of, minlength=images)


def bleu_counts(corpus: Corpus) -> list[np.ndarray]:
    """For each image: its length, its closest reference's, and per order the matched and all n-grams.

    Of two references that are equally close, the shorter counts.
    """
    lengths, image_of, images = corpus.reference_lengths, corpus.image_of, len(corpus.candidate_lengths)
    ranked = np.lexsort((lengths, abs(lengths - corpus.candidate_lengths[image_of]), image_of))
    counts = [corpus.candidate_lengths, lengths[ranked][np.diff(image_of, prepend=-1) > 0]]
    for own, theirs, matched, _ in corpus.orders:
        allowed = np.zeros_like(own.times)
        np.maximum.at(allowed, matched[matched >= 0], theirs.times[matched >= 0])
        counts += [
            np.bincount(own.sentence, times, images) for times in (np.minimum(own.times, allowed), own.times)
        ]
    return counts


def bleu(length: float, closest: float, *grams: float) -> list[float]:
    """BLEU-1 to 4, from the sums of `bleu_counts`."""
    tiny, small = 1e-15, 1e-9  # pycocoevalcap's guards against empty counts
    ratio = (length + tiny) / (closest + small)
    penalty = math.exp(1 - 1 / ratio) if ratio < 1 else 1.0
    scores, product = [], 1.0
    for size, (matched, total) in enumerate(zip(grams[::2], grams[1::2], strict=True), 1):
        product *= (matched + tiny) / (total + small)
        scores.append(float(product ** (1 / size) * penalty))
    return scores


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """The F-measure of the best precision and the best recall of a longest common subsequence."""
    positions: dict[str, int] = {}
    for position, word in enumerate(candidate):
        positions[word] = positions.get(word, 0) | 1 << position
    all_set = (1 << len(candidate)) - 1
    most_common, recall = 0, 0.0
    for reference in references:
        # The bit-parallel form of the usual table: each bit that ends up clear is one common word.
        row = all_set
        for word in reference:
            if word in positions:
                matches = row & positions[word]
                row = (row + matches) | (row - matches)
        common = len(candidate) - (row & all_set).bit_count()
        if common > most_common:
            most_common = common
        if common and common / len(reference) > recall:
            recall = common / len(reference)
    if not most_common:
        return 0.0
    precision = most_common / len(candidate)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)
