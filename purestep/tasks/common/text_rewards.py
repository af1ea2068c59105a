"""The reward functions that come with purestep. Yours take the same arguments."""

from collections.abc import Sequence
from typing import Any

import regex

from purestep.scoring import answers
from purestep.scoring.reward import OUT_OF_REACH, Frequencies, cider_reward, hash_references
from purestep.utils.errors import UserError
from purestep.utils.words import UNICODE

Completions = Sequence[Sequence[dict[str, Any]] | str]
References = Sequence[Sequence[str]]


def cider_d(
    completions: Completions,
    references: References,
    finished: Sequence[bool],
    cider_frequencies: Frequencies,
) -> list[float | None]:
    """A reward: CIDEr-D against the references, with the training split's document frequencies.

    The end of a text counts as a word, so one that stops in mid-phrase or runs out of tokens loses credit.
    """
    words = hash_references([[UNICODE.compared(text)] for text in _texts(completions)])
    for row, has_ended in zip(words[:, 0], finished, strict=True):
        if not has_ended:
            row[row.count_nonzero() - 1] = 0
    theirs = hash_references([list(map(UNICODE.compared, group)) or [""] for group in references])
    theirs = theirs[..., : words.shape[2] + OUT_OF_REACH]
    rewards = cider_reward(words, theirs, cider_frequencies)[:, 0].tolist()
    return [reward if group else None for reward, group in zip(rewards, references, strict=True)]


def vqa_accuracy(
    completions: Completions, references: References, answer_options: References = ()
) -> list[float | None]:
    """A reward: the accuracy that a run and `purestep score` report, from 0 to 1."""
    rows = zip(_texts(completions), references, answer_options or [()] * len(references), strict=True)
    return [
        answers.answer_accuracy(answers.as_submitted(text, group), group, options) if group else None
        for text, group, options in rows
    ]


def exact_match(
    completions: Completions,
    references: References,
    ignore_case: bool = False,
    answer_options: References = (),
) -> list[float | None]:
    """A reward: 1 if the text is one of the references, apart from white space, and otherwise 0."""

    def form(text: str, options: Sequence[str]) -> str:
        text = UNICODE.canonical(answers.chosen_option(text, options))
        return " ".join((UNICODE.folded(UNICODE.lower(text)) if ignore_case else text).split())

    rows = zip(_texts(completions), references, answer_options or [()] * len(references), strict=True)
    return [
        float(form(text, options) in [form(x, options) for x in group]) if group else None
        for text, group, options in rows
    ]


def regex_match(completions: Completions, pattern: str) -> list[float]:
    """A reward: 1 if the regular expression `pattern` is found anywhere in the text, and otherwise 0."""
    try:
        compiled = regex.compile(UNICODE.composed(pattern))  # To `re`, a vowel sign ends a word.
    except (regex.error, TypeError) as error:
        raise UserError(f"regex_match.pattern is not a regular expression: {error}") from None
    return [float(bool(compiled.search(UNICODE.composed(text)))) for text in _texts(completions)]


def _texts(completions: Completions) -> list[str]:
    return [x if isinstance(x, str) else x[0]["content"] for x in completions]
