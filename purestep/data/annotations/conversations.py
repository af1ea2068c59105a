"""Turns a conversation into questions and answers, from LLaVA's layout or that of chat templates."""

import re
from collections.abc import Iterator
from typing import Any

from purestep.base.errors import UserError, require

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "bot"), "assistant"),
    "system": "system",
}
_PLACEHOLDER = re.compile(r"<image(?:[ _]?\d+)?>|<\|image(?:_\d+|_pad)?\|>|<img>.*?</img>")


def exchanges(conversation: Any) -> list[tuple[str, list[str]]]:
    """Each of the user's turns, without the image's placeholder, and the answer to it if there is one."""
    require(isinstance(conversation, list) and conversation, "the conversation should be a list of turns.")
    found: list[tuple[str, list[str]]] = []
    for role, content in (pair for turn in conversation for pair in _said(turn)):
        text = without_placeholder(_text(content))
        if role == "user":
            require(not found or found[-1][1], "the user has two turns in a row.")
            found.append((text, []))
        elif role == "assistant":
            require(found and not found[-1][1], "the assistant has a turn that answers nothing.")
            found[-1][1].append(text)
    require(found, "the user has no turn.")
    return found


def without_placeholder(text: str) -> str:
    return " ".join(_PLACEHOLDER.sub(" ", text).split())


def images_in(conversation: Any) -> list[Any]:
    """Those that the turns themselves name, as in {"type": "image", "image": "a.jpg"}."""
    contents = (content for turn in conversation for _, content in _said(turn) if isinstance(content, list))
    parts = (part for content in contents for part in content if isinstance(part, dict))
    found = (next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None) for part in parts)
    return [each.get("url") if isinstance(each, dict) else each for each in found if each]


def _said(turn: Any) -> Iterator[tuple[str, Any]]:
    require(isinstance(turn, dict), f"a turn should be an object, not {turn!r:.60}.")
    if "user" in turn:  # The Cauldron has both sides in one object.
        yield from ((role, turn[role]) for role in ("user", "assistant") if turn.get(role))
        return
    role = str(turn.get("role", turn.get("from"))).strip()
    require(role.lower() in _ROLES, f"the role {role!r} is none of {', '.join(_ROLES)}.")
    yield _ROLES[role.lower()], turn.get("content", turn.get("value"))


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return " ".join(_text(part["text"]) for part in content if part.get("text") is not None)
    if type(content) not in (str, int, float):
        raise UserError(f"a turn should hold text, not {content!r:.60}.")
    return str(content)
