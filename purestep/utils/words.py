"""Cuts text in any script into words, for models to learn and for rewards and scores to compare.

A vocabulary names the rules that it was made with: "unicode", or the simpler "spaces".
"""

import re
import unicodedata
from functools import cache
from typing import TYPE_CHECKING, Protocol

from purestep.utils.errors import require_choice

if TYPE_CHECKING:
    import regex


@cache
def _compile(pattern: str) -> "regex.Pattern[str]":
    """Compiles a pattern on its first use, since text in ASCII needs hardly any of them."""
    import regex

    return regex.compile(pattern, regex.VERSION1)  # It has set operations.


# Chinese, Japanese and Yi. A character is about a word, and so models learn it as one.
_CHARACTER = r"[[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Bopo}\p{scx=Yi}]&&[\p{L}\p{Nl}]]"
# Thai, Lao, Khmer, Burmese and others, whose words only a dictionary could find.
_LETTER = r"[[\p{Line_Break=SA}\p{Javanese}\p{Balinese}]&&\p{L}]"
# A letter with its marks, and with the Thai and Lao vowels that are letters before or after it.
_CLUSTER = rf"\p{{Logical_Order_Exception}}?{_LETTER}[\p{{M}}\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3]*"
_TSHEG = "\u0f0b\u0f0c"  # It follows each Tibetan syllable.
# Unicode files these signs as punctuation. The Treebank counts them as words, as it does %.
_SIGNS = "§¶†‡•‰‱\u2032\u2033\u066a"
_FULL_WIDTH_PUNCTUATION = r"\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f\uff3b\uff3d\uff5b\uff5d"
_EDGES = ".,;:!?\"'`()[]{}-"

_CHARACTERS = rf"{_CHARACTER}\p{{M}}*"
_BETWEEN_CHARACTERS = rf"(?<={_CHARACTER}\p{{M}}*) (?={_CHARACTER})"
_UNITS = rf"({_CHARACTER}\p{{M}}*|{_CLUSTER})|[{_TSHEG}]"
_RUNS_ON = rf"{_LETTER}|[{_TSHEG}]"
# Full-width and half-width forms, and the shapes of Arabic letters.
_VARIANTS = rf"[[\ufb50-\ufdff\ufe70-\ufefc\uff00-\uffef]--[{_FULL_WIDTH_PUNCTUATION}]]+"
_TYPED = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc", "'") | dict.fromkeys("\u2010\u2011", "-"))
_HIDDEN_SPACE = rf"(?<!{_LETTER}\p{{M}}*)\u200b"
_INVISIBLE = r"\p{Default_Ignorable_Code_Point}"
# Joiners and variation selectors shape the letters beside them.
_IDLE = r"[\p{Default_Ignorable_Code_Point}--[\p{Join_Control}\p{Variation_Selector}]]"
# Within a word, Unicode's word boundaries allow some, as in Catalan's l·l or in Hebrew's abbreviations.
_WITHIN_WORDS = r"[[\p{WB=MidLetter}\p{WB=ALetter}]&&[\p{P}--\uff1a]]"
_PUNCTUATION = (
    rf"(?:(?<=[\p{{L}}\p{{M}}--{_CHARACTER}]){_WITHIN_WORDS}(?=[\p{{L}}--{_CHARACTER}])"
    r"|(?<=\d)[\u066b\u066c](?=\d))(*SKIP)(*FAIL)"
    rf"|[\p{{P}}--[\x00-\x7f{_TSHEG}{_SIGNS}]]"
)
_WORD_PARTS = rf"[\p{{M}}[\p{{P}}--[\x00-\x7f{_SIGNS}]]]"
_FULL_STOPS = r"[\p{Sentence_Terminal}--[!?]]+$"
_QUESTION_WORD = r"'?[\p{L}\p{N}][\p{L}\p{N}\p{M}]*"

# The patterns of `SpaceRules`, which need no Unicode properties.
_CJK_CHARACTER = "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
_CJK_PUNCTUATION = "[\u3001\u3002\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]"
_CJK_CHARACTER_OR_PUNCTUATION = f"({_CJK_CHARACTER})|{_CJK_PUNCTUATION}"
_BETWEEN_CJK_CHARACTERS = f"(?<={_CJK_CHARACTER}) (?={_CJK_CHARACTER})"
_LATIN_EDGES = _EDGES + "\u2013\u2014\u2026\u2018\u2019\u201c\u201d\u00ab\u00bb\u00bf\u00a1"


class TextRules(Protocol):
    """The rules that prepare the text that goes into a vocabulary, and the text that comes out of it."""

    def compose_accents(self, text: str) -> str:
        """Returns `text` as a published tokenizer gets it."""

    def plain_words(self, text: str) -> str:
        """Returns `text` as a trained tokenizer gets it: lower-case words with spaces between them."""

    def join_characters(self, words: str) -> str:
        """Removes from `words` the spaces that `plain_words` puts between Chinese characters."""

    def question_words(self, text: str) -> list[str]:
        """Returns the words of the question `text`, for a table of whole words."""


class UnicodeRules:
    """The rules that cut any script by Unicode's properties. Scores, rewards and new vocabularies use them.

    Example:
        >>> UNICODE.plain_words("A cat, «Müller's» 黑猫。")
        "a cat müller's 黑 猫"
        >>> UNICODE.question_words("What's that?")
        ['what', "'s", 'that']
    """

    def compose_accents(self, text: str) -> str:
        """Returns `text` with one encoding for each accented letter (NFC)."""
        return unicodedata.normalize("NFC", text)

    def canonicalize(self, text: str) -> str:
        """Returns `text` in one spelling, however it was typed.

        Accents are composed, letters have the usual width, apostrophes and hyphens are ASCII's, and the
        invisible characters that only control the layout are gone.
        """
        if text.isascii():
            return text
        text = _compile(_HIDDEN_SPACE).sub(" ", text)
        text = _compile(_IDLE).sub("", text)
        text = _compile(_VARIANTS).sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
        return self.compose_accents(text.translate(_TYPED))

    def lower(self, text: str) -> str:
        """Returns `text` in lower case, without the second dot that Python gives Turkish İ."""
        if text.isascii():
            return text.lower()
        return self.compose_accents(text.lower().replace("i\u0307", "i"))

    def fold_case(self, lowered: str) -> str:
        """Prepares a `lowered` text for comparing: ß becomes ss, Greek gets one sigma, and joiners go."""
        if lowered.isascii():
            return lowered
        return self.compose_accents(_compile(_INVISIBLE).sub("", lowered).casefold())

    def blank_punctuation(self, text: str) -> str:
        """Returns `text` with spaces for the punctuation beyond ASCII. Each score has rules for ASCII's."""
        return text if text.isascii() else _compile(_PUNCTUATION).sub(" ", text)

    def without_full_stop(self, text: str) -> str:
        """Returns `text` without the full stops, of any script, at its end."""
        return _compile(_FULL_STOPS).sub("", text)

    def plain_words(self, text: str) -> str:
        """Returns `text` as a model learns and writes it: in lower case, without punctuation around words."""
        if not text.isascii():
            text = self.blank_punctuation(self.canonicalize(text.encode(errors="replace").decode()))
            text = _compile(_CHARACTERS).sub(r" \g<0> ", text)
        return _strip_words(self.lower(text), _EDGES)

    def join_characters(self, words: str) -> str:
        """Removes from `words` the spaces that `plain_words` puts between Chinese characters."""
        return _compile(_BETWEEN_CHARACTERS).sub("", words)

    def cut(self, text: str) -> str:
        """Returns `text` with spaces between the characters, clusters or syllables of scripts without any."""
        if text.isascii():
            return text
        return _compile(_UNITS).sub(r" \1 ", _compile(_INVISIBLE).sub("", text))

    def runs_on(self, text: str) -> bool:
        """Returns whether `text` has a script, such as Thai, that `cut` divides and `plain_words` doesn't."""
        return bool(_compile(_RUNS_ON).search(text))

    def words_to_compare(self, text: str) -> str:
        """Returns the words of `text` as a reward compares them, with spaces between them."""
        words = self.plain_words(text)
        if words.isascii():
            return words
        return _strip_words(self.fold_case(self.cut(words)), _EDGES)

    def question_words(self, text: str) -> list[str]:
        """Returns the runs of letters and digits in `text`. An apostrophe starts a new one."""
        return _compile(_QUESTION_WORD).findall(self.words_to_compare(text))


class SpaceRules:
    """The rules that cut scripts with spaces, and Chinese and Japanese, whose characters count as words.

    A model's weights only fit the words that it has learned, so these rules must not change.
    """

    def compose_accents(self, text: str) -> str:
        """Returns `text` unchanged, which leaves its accents to the tokenizer."""
        return text

    def plain_words(self, text: str) -> str:
        """Returns the words of `text` in lower case, without Latin or Chinese punctuation around them."""
        spaced = re.sub(_CJK_CHARACTER_OR_PUNCTUATION, r" \1 ", unicodedata.normalize("NFC", text))
        return _strip_words(spaced.encode(errors="replace").decode().lower(), _LATIN_EDGES)

    def join_characters(self, words: str) -> str:
        """Removes from `words` the spaces that `plain_words` puts between Chinese characters."""
        return re.sub(_BETWEEN_CJK_CHARACTERS, "", words)

    def question_words(self, text: str) -> list[str]:
        """Returns the runs of letters and digits in `text`. A vowel sign ends one, and ' starts one."""
        return re.findall(r"'?[^\W_]+", self.plain_words(text))


UNICODE = UnicodeRules()
SPACES = SpaceRules()
_RULES_BY_NAME: dict[str, TextRules] = {"unicode": UNICODE, "spaces": SPACES}


def text_rules(name: str) -> TextRules:
    """Returns the rules that an entry of assets/index.json calls `name`."""
    require_choice("A vocabulary's text_rules in assets/index.json", name, _RULES_BY_NAME)
    return _RULES_BY_NAME[name]


def as_letters(text: str) -> str:
    """Returns `text` with a letter for each mark inside a word, for patterns that know only letters.

    The length stays the same. Apply `UnicodeRules.blank_punctuation` first.
    """
    return text if text.isascii() else _compile(_WORD_PARTS).sub("\u00aa", text)


def _strip_words(text: str, edges: str) -> str:
    """Removes the characters `edges` from both ends of each word, and drops the words that this empties."""
    words = (word.strip(edges) for word in text.split())
    return " ".join(word for word in words if word)
