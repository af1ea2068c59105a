"""CIDEr-D, BLEU and ROUGE-L, with the values and the scale of pycocoevalcap."""

import math
from collections.abc import Sequence

import numpy as np

from purestep.scoring.ngrams import ORDERS, Corpus, Words, count_ngrams
from purestep.scoring.ptb_tokenizer import split_words

SIGMA = 6.0  # the width, in words, of CIDEr-D's Gaussian penalty on a difference in length
_ROUGE_BETA = 1.2


def score_captions(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> dict[str, float]:
    """Returns a corpus's "cider", "bleu1" to "bleu4", and "rouge_l".

    Args:
        candidates: one caption for each image.
        references: each image's reference captions.
        tokenized: whether the texts are tokenized already, and so only split at spaces.

    Example:
        >>> scores = score_captions(["A dog runs.", "A cat."], [["a dog runs"], ["a cat"]])
        >>> round(scores["bleu1"], 3), scores["rouge_l"]
        (1.0, 1.0)
    """
    statistics = caption_statistics(candidates, references, tokenized)
    return corpus_scores(statistics.mean(0), len(candidates))


def caption_statistics(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> np.ndarray:
    """Returns float64 [images, 12]: each image's CIDEr-D, its ROUGE-L, and its ten counts for BLEU.

    `corpus_scores` takes the means of these columns, so a bootstrap can resample the rows.

    Args:
        candidates: one caption for each image.
        references: each image's reference captions.
        tokenized: whether the texts are tokenized already, and so only split at spaces.
    """
    candidate_words = [split_words(caption, tokenized) for caption in candidates]
    reference_words = [[split_words(caption, tokenized) for caption in group] for group in references]
    corpus = count_ngrams(candidate_words, reference_words)
    rouges = [_compute_rouge_l(*pair) for pair in zip(candidate_words, reference_words, strict=True)]
    return np.stack([_compute_cider_d(corpus), rouges, *_count_for_bleu(corpus)], 1)


def corpus_scores(means: np.ndarray, images: int) -> dict[str, float]:
    """Returns the scores by name, from the `means` [12] of `caption_statistics` over so many `images`."""
    counts = (means[2:] * images).round().tolist()
    bleus = {f"bleu{size}": value for size, value in enumerate(_compute_bleu(*counts), 1)}
    return {"cider": float(means[0]), **bleus, "rouge_l": float(means[1])}


def _compute_cider_d(corpus: Corpus) -> np.ndarray:
    """Returns each image's score, [images]. Document frequencies come from the corpus's references."""
    images = len(corpus.candidate_lengths)
    image_of = corpus.image_of
    similarity = np.zeros(len(image_of))  # of each reference to its image's candidate
    for candidates, references, matched, frequency in corpus.orders:
        idf = np.log(images / np.maximum(frequency, 1))
        candidate_weights = candidates.times * idf[candidates.gram]
        reference_weights = references.times * idf[references.gram]
        # An n-gram without a match has the index -1, which picks the appended 0.
        overlap = np.minimum(np.append(candidate_weights, 0)[matched], reference_weights) * reference_weights
        norms = np.sqrt(
            np.bincount(candidates.sentence, candidate_weights**2, images)[image_of]
            * np.bincount(references.sentence, reference_weights**2, len(image_of))
        )
        similarity += np.bincount(references.sentence, overlap, len(image_of)) / np.where(norms > 0, norms, 1)
    gap = corpus.candidate_lengths[image_of] - corpus.reference_lengths
    similarity *= np.exp(-(gap**2) / (2 * SIGMA**2))
    return 10 / ORDERS * np.bincount(image_of, similarity, images) / np.bincount(image_of, minlength=images)


def _count_for_bleu(corpus: Corpus) -> list[np.ndarray]:
    """Returns the ten counts from which BLEU follows, [images] each.

    They are the candidate's length, that of the closest reference, and for each order the candidate's matched
    n-grams and all its n-grams. Of two references that are equally close, the shorter counts.
    """
    images = len(corpus.candidate_lengths)
    image_of = corpus.image_of
    lengths = corpus.reference_lengths
    by_closeness = np.lexsort((lengths, abs(lengths - corpus.candidate_lengths[image_of]), image_of))
    is_first_of_image = np.diff(image_of, prepend=-1) > 0
    counts = [corpus.candidate_lengths, lengths[by_closeness][is_first_of_image]]
    for candidates, references, matched, _ in corpus.orders:
        # An n-gram matches at most as often as any one reference has it.
        allowed = np.zeros_like(candidates.times)
        np.maximum.at(allowed, matched[matched >= 0], references.times[matched >= 0])
        counts.append(np.bincount(candidates.sentence, np.minimum(candidates.times, allowed), images))
        counts.append(np.bincount(candidates.sentence, candidates.times, images))
    return counts


def _compute_bleu(length: float, closest: float, *grams: float) -> list[float]:
    """Returns BLEU-1 to BLEU-4, from the sums of `_count_for_bleu`."""
    tiny, small = 1e-15, 1e-9  # pycocoevalcap's guards against empty counts
    ratio = (length + tiny) / (closest + small)
    penalty = math.exp(1 - 1 / ratio) if ratio < 1 else 1.0
    scores = []
    product = 1.0
    for size, (matched, total) in enumerate(zip(grams[::2], grams[1::2], strict=True), 1):
        product *= (matched + tiny) / (total + small)
        scores.append(float(product ** (1 / size) * penalty))
    return scores


def _compute_rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """Returns the F-measure of the best precision and the best recall of a longest common subsequence."""
    positions: dict[str, int] = {}  # for each word, a bit for each of its places in the candidate
    for position, word in enumerate(candidate):
        positions[word] = positions.get(word, 0) | (1 << position)
    all_set = (1 << len(candidate)) - 1
    most_common = 0
    recall = 0.0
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
