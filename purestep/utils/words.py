"""How text in any script is cut into words, for models to learn and for rewards and scores to compare."""

import unicodedata
from functools import cache
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import regex


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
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


class TextRules(Protocol):
    """Prepares the text that goes into a vocabulary, and the text that comes out of it."""

    def composed(self, text: str) -> str:
        """Returns the text that a published tokenizer gets."""

    def plain(self, text: str) -> str:
        """Returns the text that a trained tokenizer gets: lower-case words with spaces between them."""

    def joined(self, plain: str) -> str:
        """Removes the spaces that `plain` puts between Chinese characters."""

    def question_words(self, text: str) -> list[str]:
        """Returns the words of a question, for a table of whole words."""


class UnicodeRules:
    """Cuts text in any script by Unicode's properties. Scores, rewards and new vocabularies use it."""

    def composed(self, text: str) -> str:
        """With one encoding for each accented letter."""
        return unicodedata.normalize("NFC", text)

    def canonical(self, text: str) -> str:
        """Composed, in letters of the usual width, with typed apostrophes, and without layout's controls."""
        if text.isascii():
            return text
        text = _compiled(_IDLE).sub("", _compiled(_HIDDEN_SPACE).sub(" ", text))
        text = _compiled(_VARIANTS).sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        return self.composed(text.translate(_TYPED))

    def lower(self, text: str) -> str:
        # Python gives Turkish İ a second dot.
        return text.lower() if text.isascii() else self.composed(text.lower().replace("i\u0307", "i"))

    def folded(self, lowered: str) -> str:
        """For comparing, not for showing: ß is ss, Greek has one sigma, and joiners are gone."""
        return (
            lowered if lowered.isascii() else self.composed(_compiled(_INVISIBLE).sub("", lowered).casefold())
        )

    def unpunctuated(self, text: str) -> str:
        """With spaces for the punctuation beyond ASCII. Each score has its own rules for ASCII's."""
        return text if text.isascii() else _compiled(_PUNCTUATION).sub(" ", text)

    def without_full_stop(self, text: str) -> str:
        return _compiled(_FULL_STOPS).sub("", text)

    def plain(self, text: str) -> str:
        """As a model learns and writes it: in lower case, and without the punctuation around its words."""
        if not text.isascii():
            text = self.unpunctuated(self.canonical(text.encode(errors="replace").decode()))
            text = _compiled(_CHARACTERS).sub(r" \g<0> ", text)
        return _stripped(self.lower(text))

    def joined(self, plain: str) -> str:
        """Without the spaces that `plain` puts between Chinese characters."""
        return _compiled(_BETWEEN_CHARACTERS).sub("", plain)

    def cut(self, text: str) -> str:
        """With spaces between the characters, clusters or syllables of the scripts that have none."""
        return text if text.isascii() else _compiled(_UNITS).sub(r" \1 ", _compiled(_INVISIBLE).sub("", text))

    def runs_on(self, plain: str) -> bool:
        """Whether it is in a script that `plain` leaves as it is written, and that `cut` divides."""
        return bool(_compiled(_RUNS_ON).search(plain))

    def compared(self, text: str) -> str:
        """The words that a reward compares, with spaces between them."""
        plain = self.plain(text)
        return plain if plain.isascii() else _stripped(self.folded(self.cut(plain)))

    def question_words(self, text: str) -> list[str]:
        """Runs of letters and digits. An apostrophe starts a new one, as in what 's."""
        return _compiled(_QUESTION_WORD).findall(self.compared(text))


def as_letters(text: str) -> str:
    """An unpunctuated text at the same length, with a letter for each mark, for patterns that know none."""
    return text if text.isascii() else _compiled(_WORD_PARTS).sub("\u00aa", text)


def _stripped(text: str) -> str:
    return " ".join(filter(None, (word.strip(_EDGES) for word in text.split())))


UNICODE = UnicodeRules()
