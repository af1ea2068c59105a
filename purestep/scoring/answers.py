"""Says whether an answer is right: by exact match, by VQA's official accuracy, or by SQuAD's scores."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from purestep.utils.words import UNICODE

END_OF_THOUGHTS = "</think>"
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = {
    "none": "0", "zero": "0", "one": "1", "two": "2", "three": "3", "four": "4", "five": "5", "six": "6",
    "seven": "7", "eight": "8", "nine": "9", "ten": "10",
}  # fmt: skip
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
_FULL_AGREEMENT = 3  # An answer is wholly right if so many annotators gave it.
_ANNOTATORS = 10  # VQA's rules are for a question with so many answers.
# An option's letter, perhaps followed by the option's text.
_OPTION_LETTER = re.compile(r"\(?([A-Za-z])(?:[.):]\s*(.*))?", re.DOTALL)
_WITHOUT_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _trim(answer: str) -> str:
    """Returns the answer on one line, in Unicode's canonical spelling, and without spaces at its ends."""
    return UNICODE.canonicalize(answer).replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalise_answer(answer: str) -> str:
    """Returns the `answer` by VQA's rules: in lower case, with digits, and without punctuation or articles.

    Example:
        >>> normalise_answer("The Two dogs.")
        '2 dogs'
    """
    text = original = UNICODE.blank_punctuation(_trim(answer))
    for mark in _PUNCTUATION:
        is_deleted = f"{mark} " in original or f" {mark}" in original or re.search(r"\d,\d", original)
        text = text.replace(mark, "" if is_deleted else " ")
    text = UNICODE.lower(re.sub(r"\.(?!\d)", "", text))
    words = (_NUMBERS.get(word, word) for word in text.split())
    return " ".join(_CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the"))


@lru_cache(maxsize=1 << 18)
def _normalise_lightly(answer: str) -> str:
    """Returns the answer in lower case and without a final full stop, as an annotator would type it."""
    return UNICODE.without_full_stop(UNICODE.lower(_trim(answer)))


def _normalise_for_exact_match(answer: str) -> str:
    """Returns the answer without its case and a final full stop, and with a digit for a lone number.

    Signs, operators, digits, line breaks and indentation stay.
    """
    text = UNICODE.fold_case(UNICODE.lower(UNICODE.canonicalize(answer))).strip()
    lines = (re.sub(r"(?<=\S)\s+", " ", line.rstrip()) for line in text.splitlines())
    shortened = UNICODE.without_full_stop("\n".join(lines))
    if shortened:  # An answer may be nothing but a full stop.
        text = shortened
    return text if text == "none" else _NUMBERS.get(text, text)


def _choose_normalisation(references: Sequence[str]) -> Callable[[str], str]:
    """Returns the function that spells the answers to a question with these references."""
    if len(references) != _ANNOTATORS:
        return _normalise_lightly
    # VQA's official rules normalise answers only where the annotators differ.
    annotators_differ = len({_trim(reference) for reference in references}) > 1
    return normalise_answer if annotators_differ else _trim


def normalise_references(references: Sequence[str]) -> list[str]:
    """Returns one question's `references` in a spelling that counts as right if a model answers with it."""
    normalise = _choose_normalisation(references)
    return [normalise(reference) for reference in references]


def list_compared_spellings(answer: str) -> set[str]:
    """Returns each spelling that `normalise_references` can give an `answer`, whatever stands beside it."""
    return {_trim(answer), _normalise_lightly(answer), normalise_answer(answer)}


def answer_accuracy(answer: str, references: Sequence[str], options: Sequence[str] = ()) -> float:
    """Returns 1 if the answer is any of the references, and otherwise 0. Thoughts before it don't count.

    Args:
        answer: the model's text.
        references: the right answers. Ten of them are taken as annotators' answers, and give VQA's accuracy:
            the mean of min(1, matches / 3) over the ways to leave one annotator out.
        options: the choices of a multiple-choice question. A letter then stands for its option.

    Example:
        >>> answer_accuracy("Two.", ["2"])
        1.0
        >>> answer_accuracy("B", ["star"], options=["circle", "star"])
        1.0
        >>> round(answer_accuracy("cat", ["cat"] * 2 + ["dog"] * 8), 2)
        0.6
    """

    def find_conclusion(text: str) -> str:
        return resolve_option_letter(text.rpartition(END_OF_THOUGHTS)[2], options)

    answer = find_conclusion(answer)
    references = [find_conclusion(reference) for reference in references]
    if len(references) == _ANNOTATORS:
        return _compute_vqa_accuracy(answer, references)
    return float(_normalise_for_exact_match(answer) in map(_normalise_for_exact_match, references))


def _compute_vqa_accuracy(answer: str, references: Sequence[str]) -> float:
    normalise = _choose_normalisation(references)
    spellings = [normalise(text) for text in (answer, *references)]
    if normalise is not _trim:
        spellings = [UNICODE.fold_case(spelling) for spelling in spellings]
    matches = spellings[1:].count(spellings[0])
    if_match_left_out = min(1, (matches - 1) / _FULL_AGREEMENT)
    if_other_left_out = min(1, matches / _FULL_AGREEMENT)
    return (matches * if_match_left_out + (_ANNOTATORS - matches) * if_other_left_out) / _ANNOTATORS


def resolve_option_letter(answer: str, options: Sequence[str]) -> str:
    """Returns which of the `options` "B", "(b)" or "B. star" points to, and any other `answer` as it is."""
    match = _OPTION_LETTER.fullmatch(answer.strip())
    if not match or (answer.islower() and answer.strip() in options):  # The listed letters are capitals.
        return answer
    letter, text_after = match.groups()
    index = ord(letter.upper()) - ord("A")
    if index >= len(options) or not options[index]:
        return answer
    if text_after and _normalise_for_exact_match(text_after) != _normalise_for_exact_match(options[index]):
        return answer
    return options[index]


def prepare_generated_answer(answer: str, references: Sequence[str]) -> str:
    """Returns a model's freely written `answer` as it is scored against these `references`.

    VQA's rules may tell "Yes." from "yes", so for its questions the answer is typed as an annotator's is.
    """
    return _normalise_lightly(answer) if len(references) == _ANNOTATORS else answer


def accuracy_by_type(accuracies: Sequence[float], types: Sequence[str | None]) -> dict[str, float]:
    """Returns the mean "accuracy", and the mean for each type of answer, such as "accuracy_yes_no".

    Args:
        accuracies: each question's accuracy.
        types: each question's type of answer, or None.
    """
    groups = defaultdict(list)
    for accuracy, kind in zip(accuracies, types, strict=True):
        groups["accuracy"].append(accuracy)
        if kind:
            groups[f"accuracy_{re.sub(r'[ /]', '_', kind)}"].append(accuracy)
    return {name: math.fsum(values) / len(values) for name, values in sorted(groups.items())}


def score_extracted_answer(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Returns SQuAD's "f1" of the words and its "exact_match", each from 0 to 1.

    Args:
        answer: the text that a model has extracted from a context.
        references: the right answers, of which the most suitable counts. Without any, "" is right.
    """
    words = _split_as_squad(answer)
    reference_words = [split for split in map(_split_as_squad, references) if split]
    if not reference_words:
        reference_words = [[]]
    return {
        "f1": max(_compute_f1(words, reference) for reference in reference_words),
        "exact_match": float(words in reference_words),
    }


def _split_as_squad(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_WITHOUT_ASCII_PUNCTUATION)).split()


def _compute_f1(words: list[str], reference: list[str]) -> float:
    if not (words and reference):
        return float(words == reference)
    return 2 * (Counter(words) & Counter(reference)).total() / (len(words) + len(reference))
