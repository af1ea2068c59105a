"""SQuAD's exact match and token F1 for an answer that was extracted from a context."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _f1(words: list[str], reference: list[str]) -> float:
    if not (words and reference):
        return float(words == reference)
    return 2 * (Counter(words) & Counter(reference)).total() / (len(words) + len(reference))


def span_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Each score from 0 to 1, against the reference that suits it best. Without any, "" is right."""
    words, theirs = _words(answer), list(filter(None, map(_words, references))) or [[]]
    return {"f1": max(_f1(words, each) for each in theirs), "exact_match": float(words in theirs)}
