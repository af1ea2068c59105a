"""Penn Treebank tokenisation as the COCO evaluation applies it: lower case, and no punctuation."""

import re
from functools import lru_cache

from purestep.utils.words import UNICODE, as_letters

_LETTER = r"[^\W\d_]"
_ALNUM = r"[^\W_]"
_CLITIC = rf"'(?:s|m|d|re|ve|ll)(?!{_LETTER})"
_PART = rf"(?:[dol]'(?={_ALNUM}{{2}}))?{_ALNUM}+"

# Abbreviations keep their period.
_ABBREVIATION_TEXT = """
    mr mrs ms dr drs prof profs sen sens rep reps lt col gen gov govs adm rev maj sgt cpl pvt capt st ste ave
    pres lieut hon brig cmdr comdr pfc spc supt det mme mlle mt ft jr sr bros blvd rd esq vs etc al seq cf
    jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri
    ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt
    wis wisc wyo inc co cos corp pty ltd plc bancorp dept bhd assn univ intl sys mfg tel est ext sq ph.d
"""
_ABBREVIATIONS = frozenset(_ABBREVIATION_TEXT.split())

# As in a lexer, the longest match wins, and of equally long ones the first. A rule with a group
# "token" consumes only that much, and the rest is context that still counts towards its length.
_RULES = [
    re.compile(rule, re.IGNORECASE)
    for rule in (
        rf"(?P<token>{_LETTER}*[^\W\dn_])n't",
        r"n't",
        rf"(?P<token>{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*){_CLITIC}",
        _CLITIC,
        r"'n'|'n$|'em|'till?|'cause|'[2-9]0s|'\d\d$",
        rf"(?:{_LETTER}+[aeiouy]'[aeiou]{_LETTER}*|ol'|somethin'|dunkin'|c'mon|e'er|s'mores|li'l|nat'l)",
        rf"(?-i:[A-HJ-XZn])'{_LETTER}{{2,}}",
        rf"(?P<token>y'){_LETTER}|[ldj]'",
        r"(?:https?://|www\.)[^\s\"<>|()]*[^\s\"<>|.!?(){},-]",
        rf"{_ALNUM}[^\s\"<>|()]*@(?:[^\s\"<>|().]+\.)*[^\s\"<>|().,]+",
        rf"[#@]{_LETTER}{_ALNUM}*",
        r"</?[a-z][\w:.-]*/?>",
        rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        rf"{_PART}(?:[-_]{_PART})*",
        rf"{_ALNUM}[a-z0-9.,]*(?:-(?:[a-z](?:\.[a-z])+\.|[a-z0-9]+))+",
        r"[a-z0-9]+(?:-[a-z]+){0,2}(?:/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",
        r"(?-i:[A-Z]+(?:[+&][A-Z]+)+|[A-Z]*\$)",
        r"[a-z](?:\.[a-z])*\.",
        rf"(?:{'|'.join(map(re.escape, _ABBREVIATION_TEXT.split()))})\.",
        rf"(?P<token>{_PART}(?:-{_PART})*\.)[,;:]",
        r"[:;=][-o*']?(?-i:[()DPdpO\[\]])(?![a-z0-9])",
        r"\.{3,}|-+|[?!]+|''|``|\*+|_+|#+|@+",
        r".",
    )
]
# Each of these is two tokens, of which the first has so many letters.
_TWO_WORDS = {"cannot": 3, "gonna": 3, "wanna": 3, "gotta": 3, "lemme": 3, "gimme": 3}
_SYMBOL_NAMES = {
    "(": "-lrb-",
    ")": "-rrb-",
    "[": "-lsb-",
    "]": "-rsb-",
    "{": "-lcb-",
    "}": "-rcb-",
    "\u00a3": "#",
}
_PUNCTUATION = re.compile(r"['`\".?!,:;]|''|``|\.{3,}|-{1,4}")
_TYPOGRAPHY = str.maketrans(
    {"\u2018": "`", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": " ", "\u2014": " ", "\u2026": " "}
)


def tokenize(caption: str) -> list[str]:
    """Returns the `caption`'s tokens, in lower case and without punctuation.

    Beyond ASCII, `purestep.utils.words` says what is a letter, what is punctuation, and what is case.

    Example:
        >>> tokenize("The dog doesn't run.")
        ['the', 'dog', 'does', "n't", 'run']
    """
    if not caption.isascii():
        caption = UNICODE.cut(UNICODE.blank_punctuation(UNICODE.canonicalize(caption.translate(_TYPOGRAPHY))))
    tokens: list[str] = []
    for chunk in caption.replace("&amp;", "&").split():
        tokens += _split_chunk(chunk)
    return tokens


@lru_cache(maxsize=1 << 16)
def _split_chunk(chunk: str) -> tuple[str, ...]:
    """Returns the tokens of a run of characters without a space."""
    if chunk.isalpha():
        return _finish_token(chunk)
    if _is_word_and_punctuation(chunk):  # These are nearly all of the rest, and trying each rule is slow.
        return _finish_token(chunk[:-1])
    return _split_by_rules(chunk)


def _is_word_and_punctuation(chunk: str) -> bool:
    """Returns whether the chunk is a plain word, and then a comma or a period that isn't part of the word."""
    word, last = chunk[:-1], chunk[-1]
    if not (word.isascii() and word.isalpha()):
        return False
    return last == "," or (last == "." and len(word) > 1 and word.lower() not in _ABBREVIATIONS)


def _split_by_rules(chunk: str) -> tuple[str, ...]:
    letters = as_letters(chunk)
    tokens: list[str] = []
    position = 0
    while position < len(chunk):
        matches = (rule.match(letters, position) for rule in _RULES)
        longest = max((match for match in matches if match), key=lambda match: match.end())
        consumed = longest.groupdict().get("token")
        if consumed is None:
            consumed = longest[0]
        token = chunk[position : position + len(consumed)]
        position += len(token)
        if not _PUNCTUATION.fullmatch(token):
            tokens += _finish_token(token)
    return tuple(tokens)


def _finish_token(token: str) -> tuple[str, ...]:
    """Returns the token in lower case, with names for brackets. A word like "cannot" becomes two tokens."""
    if token in _SYMBOL_NAMES:
        return (_SYMBOL_NAMES[token],)
    token = UNICODE.fold_case(UNICODE.lower(token)).replace("(", "-lrb-").replace(")", "-rrb-")
    cut = _TWO_WORDS.get(token)
    return (token[:cut], token[cut:]) if cut else (token,)


def split_words(caption: str, tokenized: bool) -> list[str]:
    """Returns the `caption`'s words as the scores compare them. `tokenized` text is only split at spaces."""
    return UNICODE.compose_accents(caption).split() if tokenized else tokenize(caption)
