"""Says whether an answer is right: by exact match, or for VQA's data by its official accuracy."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from purestep.utils.words import UNICODE

END_OF_THOUGHTS = "</think>"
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
_ANNOTATORS = 10  # VQA's rules are for a question with so many answers.
_LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)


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


def _exact_form(answer: str) -> str:
    """Signs, operators, digits, line breaks and indentation count. Case and a final full stop don't."""
    text = UNICODE.folded(UNICODE.lower(UNICODE.canonical(answer))).strip()
    lines = (re.sub(r"(?<=\S)\s+", " ", line.rstrip()) for line in text.splitlines())
    text = UNICODE.without_full_stop("\n".join(lines)) or text
    return text if text == "none" else str(_NUMBERS.get(text, text))


def _form(references: Sequence[str]) -> Callable[[str], str]:
    """Officially, answers are normalised only where the references differ."""
    if len(references) != _ANNOTATORS:
        return _as_typed
    return normalised if len({_trimmed(each) for each in references}) > 1 else _trimmed


def as_compared(references: Sequence[str]) -> list[str]:
    """In a spelling that a model can give as its answer."""
    form = _form(references)
    return [form(each) for each in references]


def compared_spellings(answer: str) -> set[str]:
    """Returns each spelling that `as_compared` can give `answer`, whatever the other references are."""
    return {_trimmed(answer), _as_typed(answer), normalised(answer)}


def answer_accuracy(answer: str, references: Sequence[str], options: Sequence[str] = ()) -> float:
    """Returns 1 if the answer is any of the references, and otherwise 0. A letter stands for its option.

    Thoughts before an answer don't count.

    Ten references are annotators' answers. They give VQA's accuracy: the mean of min(1, matches / 3) over the
    ways to leave one of them out.
    """
    conclusions = (text.rpartition(END_OF_THOUGHTS)[2] for text in (answer, *references))
    answer, *references = (chosen_option(text, options) for text in conclusions)
    if len(references) != _ANNOTATORS:
        return float(_exact_form(answer) in map(_exact_form, references))
    form = _form(references)
    forms = [form(each) for each in (answer, *references)]
    own, *theirs = forms if form is _trimmed else map(UNICODE.folded, forms)
    matches = theirs.count(own)
    without_a_match, without_another = (min(1, found / _FULL_AGREEMENT) for found in (matches - 1, matches))
    return (matches * without_a_match + (_ANNOTATORS - matches) * without_another) / _ANNOTATORS


def chosen_option(answer: str, options: Sequence[str]) -> str:
    """Returns the option that "B", "(b)" or "B. star" points to, and any other answer as it is."""
    match = _LETTER.fullmatch(answer.strip())
    if not match or (answer.islower() and answer.strip() in options):  # The listed letters are capitals.
        return answer
    index = ord(match[1].upper()) - ord("A")
    option = options[index] if index < len(options) else ""
    return option if option and _exact_form(match[2] or option) == _exact_form(option) else answer


def as_submitted(answer: str, references: Sequence[str]) -> str:
    """Returns a model's own text as it is scored. VQA's rules may tell "Yes." from "yes"."""
    return _as_typed(answer) if len(references) == _ANNOTATORS else answer


def accuracy_by_type(accuracies: Sequence[float], types: Sequence[str | None]) -> dict[str, float]:
    groups = defaultdict(list)
    for accuracy, kind in zip(accuracies, types, strict=True):
        groups["accuracy"].append(accuracy)
        if kind:
            groups[f"accuracy_{re.sub(r'[ /]', '_', kind)}"].append(accuracy)
    return {name: math.fsum(values) / len(values) for name, values in sorted(groups.items())}
