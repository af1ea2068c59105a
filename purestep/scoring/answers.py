"""The official VQA accuracy."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from purestep.base.words import UNICODE

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = dict(
    zip(
        ["none", "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"],
        [0, *range(11)],
        strict=True,
    )
)
_CONTRACTED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd
    he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't
    must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've
    somebody'd somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll
    y'all'd've you'd you'd've you'll you're you've
"""
# Each contraction, under its spellings that lack one apostrophe.
_CONTRACTIONS = {
    word[: gap.start()] + word[gap.end() :]: word
    for word in _CONTRACTED.split()
    for gap in re.finditer("'", word)
}
_FULL_AGREEMENT = 3


def _trimmed(answer: str) -> str:
    return UNICODE.canonical(answer).replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalised(answer: str) -> str:
    """In lower case, with digits for numbers, and without punctuation or articles."""
    text = original = UNICODE.unpunctuated(_trimmed(answer))
    for mark in _PUNCTUATION:
        is_deleted = f"{mark} " in original or f" {mark}" in original or re.search(r"\d,\d", original)
        text = text.replace(mark, "" if is_deleted else " ")
    words = (str(_NUMBERS.get(word, word)) for word in UNICODE.lower(re.sub(r"\.(?!\d)", "", text)).split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


@lru_cache(maxsize=1 << 18)
def _as_typed(answer: str) -> str:
    return UNICODE.without_full_stop(UNICODE.lower(_trimmed(answer)))


def _form(references: Sequence[str]) -> Callable[[str], str]:
    """Officially, answers are normalised only where the references differ."""
    if len({_trimmed(each) for each in references}) > 1:
        return normalised
    return _trimmed if len(references) > _FULL_AGREEMENT else _as_typed  # A table that somebody has typed.


def as_compared(references: Sequence[str]) -> list[str]:
    """In a spelling that a model can give as its answer."""
    form = _form(references)
    return [form(each) for each in references]


def compared_spellings(answer: str) -> set[str]:
    """Returns each spelling that `as_compared` can give `answer`, whatever the other references are."""
    return {_trimmed(answer), _as_typed(answer), normalised(answer)}


def vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    """The mean of min(1, matches / 3) over the ways to leave one reference out.

    Three references or fewer could never give 1, so there any match does.
    """
    form = _form(references)
    forms = [form(each) for each in (answer, *references)]
    own, *theirs = forms if form is _trimmed else map(UNICODE.folded, forms)
    matches, count = theirs.count(own), len(references)
    if count <= _FULL_AGREEMENT:
        return float(matches > 0)
    without_a_match, without_another = (min(1, found / _FULL_AGREEMENT) for found in (matches - 1, matches))
    return (matches * without_a_match + (count - matches) * without_another) / count


def free_text_accuracy(answer: str, references: Sequence[str]) -> float:
    """For a model that writes its answers, such as "Two." for "2": both sides are always normalised."""
    own, *theirs = (UNICODE.folded(normalised(each)) or each for each in (answer, *references))
    return vqa_accuracy(own, theirs)


def accuracy_by_type(accuracies: Sequence[float], types: Sequence[str | None]) -> dict[str, float]:
    groups = defaultdict(list)
    for accuracy, kind in zip(accuracies, types, strict=True):
        groups["accuracy"].append(accuracy)
        if kind:
            groups[f"accuracy_{re.sub(r'[ /]', '_', kind)}"].append(accuracy)
    return {name: math.fsum(values) / len(values) for name, values in sorted(groups.items())}
