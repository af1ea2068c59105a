"""Turns a docstring in Google's style into Markdown, for the generated reference pages."""

import dataclasses
import inspect
import re
import textwrap
from typing import Any

# A title such as "Args:", and the indented or blank lines below it.
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n((?: {4}.*\n|\n)+)", re.MULTILINE
)
_PARAMETER_TITLES = ("Args", "Attributes")


def read_docstring(part: Any) -> str:
    """Returns the part's own docstring without its indentation, and refuses a part that has none."""
    text = inspect.cleandoc(part.__doc__ or "")
    # A dataclass without a docstring gets its signature as one.
    assert text and not text.startswith(f"{part.__name__}("), f"{part.__qualname__} needs a docstring."
    return text + "\n"


def join_lines(text: str) -> str:
    """Returns the text on one line, with the signs escaped that Markdown would read outside of `code`."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    for index in range(0, len(pieces), 2):
        pieces[index] = pieces[index].replace("*", "\\*").replace("<", "&lt;")
    return "".join(pieces)


def split_entries(section: str) -> dict[str, str]:
    """Returns each name that a section such as `Args:` lists, with its description on one line."""
    entries = {}
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section).strip()):
        name, _, description = entry.partition(":")
        entries[name] = join_lines(description)
    return entries


def describe_parameters(part: Any) -> dict[str, str]:
    """Returns the description of each argument or field of `part`, also of those that it inherits."""
    descriptions = {}
    for owner in reversed(getattr(part, "__mro__", [part])):
        for title, section in _SECTION.findall(inspect.cleandoc(owner.__doc__ or "") + "\n"):
            if title in _PARAMETER_TITLES:
                for names, description in split_entries(section).items():
                    descriptions |= dict.fromkeys(names.split(", "), description)
    if dataclasses.is_dataclass(part):  # A setting that is also a flag is described by that flag's help.
        for field in dataclasses.fields(part):
            if "help" in field.metadata:
                descriptions.setdefault(field.name, join_lines(field.metadata["help"]))
    return descriptions


def to_markdown(part: Any, only_prose: bool = False) -> str:
    """Returns the docstring of `part` in Markdown. `only_prose` leaves out its lists and its examples."""

    def format_section(match: re.Match[str]) -> str:
        title, section = match.groups()
        if only_prose:
            return ""
        if title.startswith("Example"):
            return f"```pycon\n{textwrap.dedent(section).strip()}\n```\n\n"
        if title in _PARAMETER_TITLES:
            return "".join(f"- `{name}`: {text}\n" for name, text in split_entries(section).items()) + "\n"
        return f"**{title}:** {join_lines(section)}\n\n"

    return _SECTION.sub(format_section, read_docstring(part)).strip()
