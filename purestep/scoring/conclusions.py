"""Finds the final answer in a text that reasons first."""

import regex

from purestep.scoring.answers import END_OF_THOUGHTS

# A later mark may stand inside an earlier one, as in <answer>\boxed{3}</answer>.
_MARKS = (
    regex.compile(r"(?s)<answer>(?P<inside>.*?)</answer>"),
    regex.compile(r"\\boxed(?P<braces>\{(?P<inside>(?:[^{}]++|(?&braces))*+)\})"),
    regex.compile(r"(?<!#)#### *(?P<inside>[^\n#]+)\s*\Z"),  # GSM8K's
)
_NUMBER = regex.compile(
    r"\$?(?P<number>-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?)\$?\.?"
)


def find_conclusion(text: str) -> str:
    r"""Returns the final answer of a `text`. A number is spelled in one way for each value.

    Example:
        >>> find_conclusion(r"<think>\boxed{1}</think> It is \boxed{\frac{1}{2}}.")
        '\\frac{1}{2}'
        >>> find_conclusion("<answer> $1,000.50 </answer>")
        '1000.5'
    """
    text = text.rpartition(END_OF_THOUGHTS)[2]
    for mark in _MARKS:
        matches = list(mark.finditer(text))
        if matches:
            text = matches[-1]["inside"]
    text = text.strip()
    match = _NUMBER.fullmatch(text)
    if not match:
        return text
    digits = match["number"].replace(",", "")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
