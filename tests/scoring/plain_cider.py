"""CIDEr-D with dictionaries, straight from its formula: the oracle for the reward."""

import math
from collections import Counter


def ngrams(words):
    return [Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1)) for n in (1, 2, 3, 4)]


class PlainCider:
    def __init__(self, corpus):
        """`corpus` holds each training image's references, as lists of words."""
        self.log_images = math.log(len(corpus))
        self.frequency = Counter(
            gram
            for image in corpus
            for gram in {g for words in image for order in ngrams(words) for g in order}
        )

    def vectors(self, words):
        """For each order, the tf-idf vector and its norm. Then the length."""
        weighted = [
            {
                gram: count * (self.log_images - math.log(max(1, self.frequency[gram])))
                for gram, count in order.items()
            }
            for order in ngrams(words)
        ]
        return [(vector, math.sqrt(sum(x * x for x in vector.values()))) for vector in weighted], len(words)

    def rewards(self, samples, references):
        """One image's samples against its references."""
        vectors = [self.vectors(words) for words in references]
        return [
            10 * sum(_similarity(sample, reference) for reference in vectors) / len(vectors)
            for sample in map(self.vectors, samples)
        ]


def _similarity(sample, reference):
    total = 0.0
    for (c, c_norm), (r, r_norm) in zip(sample[0], reference[0], strict=True):
        if c_norm and r_norm:
            total += sum(min(x, r[gram]) * r[gram] for gram, x in c.items() if gram in r) / (c_norm * r_norm)
    return total / 4 * math.exp(-((sample[1] - reference[1]) ** 2) / 72)
