"""The text rules that a vocabulary can name: "unicode", or the simpler "spaces"."""

import re
import unicodedata

from purestep.utils.errors import require_choice
from purestep.utils.words import UNICODE, TextRules

_CHARACTER = "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
_PUNCTUATION = "\u3001\u3002\u3008-\u3011\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
_UNSPACED = re.compile(f"({_CHARACTER})|[{_PUNCTUATION}]")
_BETWEEN = re.compile(f"(?<={_CHARACTER}) (?={_CHARACTER})")
_EDGES = ".,;:!?\"'`()[]{}-\u2013\u2014\u2026\u2018\u2019\u201c\u201d\u00ab\u00bb\u00bf\u00a1"


class SpaceRules:
    """Cuts scripts that have spaces, and Chinese and Japanese, whose characters count as words.

    A model's weights only fit the words that it has learned, so these rules must not change.
    """

    def composed(self, text: str) -> str:
        """Returns the text unchanged, which leaves its accents to the tokenizer."""
        return text

    def plain(self, text: str) -> str:
        """Returns the words in lower case, without Latin or Chinese punctuation around them."""
        spaced = _UNSPACED.sub(r" \1 ", unicodedata.normalize("NFC", text))
        words = spaced.encode(errors="replace").decode().lower().split()
        return " ".join(filter(None, (word.strip(_EDGES) for word in words)))

    def joined(self, plain: str) -> str:
        """Removes the spaces that `plain` puts between Chinese characters."""
        return _BETWEEN.sub("", plain)

    def question_words(self, text: str) -> list[str]:
        """Returns the runs of letters and digits. A vowel sign ends one, and an apostrophe starts one."""
        return re.findall(r"'?[^\W_]+", self.plain(text))


SPACES = SpaceRules()
_BY_NAME: dict[str, TextRules] = {"unicode": UNICODE, "spaces": SPACES}


def text_rules(name: str) -> TextRules:
    """Returns the rules that an entry of assets/index.json calls `name`."""
    require_choice("A vocabulary's text_rules in assets/index.json", name, _BY_NAME)
    return _BY_NAME[name]
