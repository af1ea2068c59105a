"""The reward functions that come with purestep. Yours take the same arguments.

Each argument has one item for each sampled text, and so has the result. A completion is a plain text, or a
list with the assistant's turn. A result is None where the reward doesn't apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import regex
import safetensors.torch

from purestep.data.packed_split import Split
from purestep.scoring import answers
from purestep.scoring.cider_reward import OUT_OF_REACH, Frequencies, cider_reward, hash_references
from purestep.scoring.conclusions import find_conclusion
from purestep.tasks.interface import Setup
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
    """Rewards each text with its CIDEr-D against the references, or with None if it has none.

    The end of a text counts as a word, so one that stops in mid-phrase or runs out of tokens loses credit.

    Args:
        completions: the sampled texts.
        references: for each text, the captions or answers of its example.
        finished: for each text, whether it has ended before the length limit.
        cider_frequencies: the document frequencies of the training split, which purestep supplies.

    Example:
        >>> from purestep.scoring.cider_reward import Frequencies
        >>> from purestep.tasks.catalogue import cider_d
        >>> frequencies = Frequencies.of([["a red dog runs"], ["the blue cat sits"]])
        >>> texts, references = ["a red dog runs", "the blue cat sits"], [["a red dog runs"]] * 2
        >>> [round(reward) for reward in cider_d(texts, references, [True, True], frequencies)]
        [10, 0]
    """
    words = hash_references([[UNICODE.words_to_compare(text)] for text in _plain_texts(completions)])
    for text_words, has_ended in zip(words[:, 0], finished, strict=True):
        if not has_ended:  # Hashing has given every text the word for its end.
            text_words[text_words.count_nonzero() - 1] = 0
    reference_words = hash_references(
        [list(map(UNICODE.words_to_compare, group)) or [""] for group in references]
    )
    reference_words = reference_words[..., : words.shape[2] + OUT_OF_REACH]
    rewards = cider_reward(words, reference_words, cider_frequencies)[:, 0].tolist()
    return [reward if group else None for reward, group in zip(rewards, references, strict=True)]


def vqa_accuracy(
    completions: Completions, references: References, answer_options: References = ()
) -> list[float | None]:
    """Rewards each text with the accuracy that a run and `purestep score` report, from 0 to 1.

    Args:
        completions: the sampled texts.
        references: for each text, the annotators' answers. Without any, the reward is None.
        answer_options: for each text, the options of a multiple-choice question.

    Example:
        >>> from purestep.tasks.catalogue import vqa_accuracy
        >>> vqa_accuracy(["red", "blue"], [["red"] * 10, ["red"] * 10])
        [1.0, 0.0]
    """
    return [
        answers.answer_accuracy(answers.prepare_generated_answer(text, group), group, options)
        if group
        else None
        for text, group, options in _zip_with_options(completions, references, answer_options)
    ]


def exact_match(
    completions: Completions,
    references: References,
    ignore_case: bool = False,
    answer_options: References = (),
) -> list[float | None]:
    """Rewards a text with 1 if it is one of the references, apart from white space, and otherwise with 0.

    Args:
        completions: the sampled texts.
        references: for each text, the right ones. Without any, the reward is None.
        ignore_case: whether upper and lower case count as equal.
        answer_options: for each text, the options of a multiple-choice question. A letter stands for its
            option.

    Example:
        >>> from purestep.tasks.catalogue import exact_match
        >>> exact_match([" Red", "blue"], [["red"], ["red"]], ignore_case=True)
        [1.0, 0.0]
    """

    def normalize(text: str, options: Sequence[str]) -> str:
        text = UNICODE.canonicalize(answers.resolve_option_letter(text, options))
        if ignore_case:
            text = UNICODE.fold_case(UNICODE.lower(text))
        return " ".join(text.split())

    rewards: list[float | None] = []
    for text, group, options in _zip_with_options(completions, references, answer_options):
        right_texts = [normalize(reference, options) for reference in group]
        rewards.append(float(normalize(text, options) in right_texts) if group else None)
    return rewards


def final_answer(
    completions: Completions, references: References, answer_options: References = ()
) -> list[float | None]:
    r"""Rewards a text whose conclusion is that of a reference, from 0 to 1. The reasoning before it is free.

    A conclusion follows any `</think>`. Within that, it is the last `<answer>` or `\boxed{}`, or what follows
    `####`, if there is such a mark. Numbers are compared by their value, and the rest as by `vqa_accuracy`.

    Args:
        completions: the sampled texts.
        references: for each text, the right answers or worked solutions. Without any, the reward is None.
        answer_options: for each text, the options of a multiple-choice question.

    Example:
        >>> from purestep.tasks.catalogue import final_answer
        >>> texts = [r"<think>Is it 7?</think> So \boxed{1,200.0}.", "<think>It is 1200."]
        >>> final_answer(texts, [["600 + 600 #### 1200"]] * 2)
        [1.0, 0.0]
    """
    rewards: list[float | None] = []
    for text, group, options in _zip_with_options(completions, references, answer_options):
        conclusions = [find_conclusion(reference) for reference in group]
        option_values = [find_conclusion(option) for option in options]
        rewards.extend(vqa_accuracy([find_conclusion(text)], [conclusions], [option_values]))
    return rewards


def regex_match(completions: Completions, pattern: str) -> list[float]:
    """Rewards a text with 1 if a regular expression is found anywhere in it, and otherwise with 0.

    Args:
        completions: the sampled texts.
        pattern: the regular expression, which you bind in gin.

    Example:
        >>> from purestep.tasks.catalogue import regex_match
        >>> regex_match(["a red dog", "a cat"], pattern="red|blue")
        [1.0, 0.0]
    """
    try:
        compiled = regex.compile(UNICODE.compose_accents(pattern))  # To `re`, a vowel sign ends a word.
    except (regex.error, TypeError) as error:
        raise UserError(f"regex_match.pattern is not a regular expression: {error}") from None
    return [
        1.0 if compiled.search(UNICODE.compose_accents(text)) else 0.0 for text in _plain_texts(completions)
    ]


def load_cider_frequencies(setup: Setup, read_train: Callable[[], Split]) -> Frequencies:
    """Returns the run's document frequencies for CIDEr-D, on the CPU. They are counted once, as an asset.

    Each image is one document, which consists of its captions or of the answers to its questions.

    Args:
        setup: what the driver gives the task.
        read_train: returns the train split. It isn't called if the run has the asset already.
    """

    def make_document(items: list[Any]) -> list[str]:
        texts: list[str] = []
        for item in items:
            texts += item["answers"] if isinstance(item, dict) else [item]
        return [UNICODE.words_to_compare(text) for text in texts] or [""]

    def count_frequencies() -> bytes:
        split = read_train()
        documents = (make_document(split.items(index)) for index in range(len(split)))
        return safetensors.torch.save(Frequencies.of(documents)._asdict())

    stored = setup.assets.get("cider_frequencies.safetensors", count_frequencies)
    return Frequencies(**safetensors.torch.load(stored))


def _plain_texts(completions: Completions) -> list[str]:
    return [text if isinstance(text, str) else text[0]["content"] for text in completions]


def _zip_with_options(
    completions: Completions, references: References, answer_options: References
) -> list[tuple[str, Sequence[str], Sequence[str]]]:
    """Returns each text with its references and its options, which are empty if the data has none."""
    if not answer_options:
        answer_options = [()] * len(references)
    return list(zip(_plain_texts(completions), references, answer_options, strict=True))
