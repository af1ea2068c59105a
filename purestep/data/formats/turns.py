"""Brings a conversation, in any of the usual layouts, into the form that chat templates take.

A turn has a "role" and a "content", which lists parts: {"type": "text", "text": ...} or {"type": "image"}.
An assistant's turn that mustn't be trained on has "loss": False. Other keys, such as "tool_calls", stay.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from purestep.data.formats.entries import as_list
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.utils.errors import UserError, require

Turn = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_LOSS_KEYS = ("loss", "weight", "loss_scale", "train")
_IMAGE_KEYS = ("image", "path", "url", "image_url")
_PLACEHOLDER = re.compile(
    r"<image(?:[ _]?(?P<number>\d+))?>|<\|image(?:_(?P<phi_number>\d+)|_pad)?\|>|"
    rf"<img>(?P<file>[^<>]*(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))</img>"
)
_QUOTED_OR_NUMPY_SYNTAX = re.compile(
    r"""(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?P<gap>(?<=\})\s+(?=\{))|array\(|,\s*dtype=object\)"""
)
_PLACEHOLDER_AT_AN_EDGE = re.compile(r"\A\s*<image(?:[ _]?\d+)?>|<image(?:[ _]?\d+)?>\s*\Z")


def make_turn(role: str, text: str, images: int = 0) -> Turn:
    """Returns a turn of this `role`, with that many `images` before its `text`.

    Example:
        >>> make_turn("user", "What is it?", images=1)
        {'role': 'user', 'content': [{'type': 'image'}, {'type': 'text', 'text': 'What is it?'}]}
    """
    return {"role": role, "content": [*_make_image_parts(images), _make_text_part(text)]}


def text_of_turn(turn: Turn) -> str:
    """Returns the `turn`'s text without its images."""
    return "".join(part["text"] for part in turn["content"] if part["type"] == "text")


def count_images(turns: Sequence[Turn]) -> int:
    """Returns how many images the `turns` have."""
    return len(_list_image_parts(turns))


def is_trained(turn: Turn) -> bool:
    """Returns whether the loss covers the `turn`."""
    return turn["role"] == "assistant" and turn.get("loss", True)


def decode_cell(value: Any) -> Any:
    """Returns the turns that a CSV cell holds as JSON or as Python's text, and any other `value` as it is."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        for parse in (json.loads, _parse_python):
            with suppress(ValueError, SyntaxError, RecursionError, TypeError):
                decoded = parse(value)
                if holds_turns(decoded):
                    return decoded
    return value


def _parse_python(text: str) -> Any:
    """Reads a list as Python prints it, or as NumPy does: without commas, and within array()."""

    def respell(match: re.Match[str]) -> str:
        if match["quoted"]:
            return match["quoted"]
        return "," if match["gap"] else ""

    return ast.literal_eval(_QUOTED_OR_NUMPY_SYNTAX.sub(respell, text))


def holds_turns(value: Any) -> bool:
    """Returns whether the `value` is a conversation, and not a text or a list of answers."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {*_ROLE_KEYS, "user"})


def parse_turns(conversation: Any) -> list[Turn]:
    """Returns the turns of a `conversation` in any of the usual layouts, with their text as it is written.

    An image that a part names stays under the part's key "image", until `place_images` takes it.

    Example:
        >>> parse_turns([{"from": "human", "value": "Hi"}])
        [{'role': 'user', 'content': [{'type': 'text', 'text': 'Hi'}]}]
    """
    if isinstance(conversation, dict) and all(isinstance(column, list) for column in conversation.values()):
        # `datasets` 3 stores a list of objects as an object of lists.
        rows = zip(*conversation.values(), strict=False)
        conversation = [dict(zip(conversation, row, strict=True)) for row in rows]
    require(isinstance(conversation, list) and conversation, "the conversation should be a list of turns.")
    return [turn for stored in conversation for turn in _parse_turn(stored)]


def _parse_turn(stored: Any) -> Iterator[Turn]:
    require(isinstance(stored, dict), f"a turn should be an object, not {stored!r:.60}.")
    fields = {key: value for key, value in stored.items() if value is not None}  # Arrow fills in the others.
    if "user" in fields:  # The Cauldron has both sides in one object.
        for role in ("user", "assistant"):
            if fields.get(role):
                yield {"role": role, "content": _parse_content(fields[role])}
        return

    name = str(fields.get("role", fields.get("from"))).strip()
    require(name.lower() in _ROLES, f"the role {name!r} is none of {', '.join(_ROLES)}.")
    if name.lower() == "function_call":  # ShareGPT's text for it is the call as JSON.
        fields["tool_calls"] = _parse_calls(fields.pop("content", fields.pop("value", None)))
    content = fields.get("content", fields.get("value", "" if fields.get("tool_calls") else None))
    turn: Turn = {"role": _ROLES[name.lower()], "content": _parse_content(content)}
    for key, value in fields.items():
        if key not in (*_ROLE_KEYS, *_CONTENT_KEYS, *_LOSS_KEYS):
            turn[key] = value
    if turn["role"] == "assistant":
        require(
            not _list_image_parts([turn]), "an assistant's turn holds an image, which no model can write."
        )
        if not all(_read_mark(key, fields[key]) for key in _LOSS_KEYS if key in fields):
            turn["loss"] = False
    yield turn


def _parse_calls(text: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
    except (ValueError, TypeError):
        raise UserError(f"a function_call should hold JSON, not {text!r:.60}.") from None
    return [{"type": "function", "function": call} for call in as_list(calls)]


def _read_mark(key: str, value: Any) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    require(value in (0, 1), f"a turn's {key!r} should be true, false, 1 or 0, not {value!r:.40}.")
    return bool(value)


def _parse_content(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [_parse_part(part) for part in content]
    if type(content) not in (str, int, float):
        raise UserError(f"a turn should hold text, not {content!r:.60}.")
    return [_make_text_part(str(content))]


def _parse_part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return _make_text_part(part)
    require(isinstance(part, dict), f"a part of a turn should be an object, not {part!r:.60}.")
    image = next((part[key] for key in _IMAGE_KEYS if part.get(key)), None)
    kind = part.get("type")
    if not kind:
        kind = "image" if image else "text"
    if kind in ("image", "image_url"):
        if isinstance(image, dict):
            image = image.get("url")
        require(not str(image).startswith("data:"), "its image is a data: URL. Save it as a file.")
        return {"type": "image", "image": image}
    require(kind == "text", f"a turn holds a part of the type {kind!r}. Only text and images are read.")
    require(isinstance(part.get("text"), str), f"a part of a turn should hold text, not {part!r:.60}.")
    return _make_text_part(part["text"])


def _make_text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _make_image_parts(count: int) -> list[dict[str, Any]]:
    return [{"type": "image"} for _ in range(count)]


def _list_image_parts(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    return [part for turn in turns for part in turn["content"] if part["type"] == "image"]


def strip_placeholders(text: str) -> str:
    """Returns the `text` without placeholders for images, such as <image>."""
    return _PLACEHOLDER.sub("", text)


def place_images(turns: list[Turn], images: list[Any]) -> list[Any]:
    """Gives each of the row's `images` its part in `turns`, and returns all images in the parts' order.

    Their places are the image parts, or else placeholders such as <image> in the text. With neither, they
    stand before the user's first text.
    """
    if not _list_image_parts(turns):
        for turn in turns:
            if turn["role"] != "assistant":
                pieces: list[dict[str, Any]] = []
                for part in turn["content"]:
                    pieces += _cut_at_placeholders(part, images)
                turn["content"] = pieces
    if not _list_image_parts(turns):
        first = next(turn for turn in turns if turn["role"] == "user")
        first["content"] = [*_make_image_parts(len(images)), *first["content"]]

    parts = _list_image_parts(turns)
    named_images = [part.pop("image", None) for part in parts]
    numbers = [part.pop("number", None) for part in parts]
    if all(named_images) and len(images) in (0, len(named_images)):
        return images if images else named_images
    if None not in numbers:
        first_number = 0 if 0 in numbers else 1
        indices = [number - first_number for number in numbers]
        if set(indices) == set(range(len(images))):
            return [images[index] for index in indices]
    places = len([image for image in named_images if not image])
    advice = "" if images else " If the data is text alone, give --columns=image=."
    require(
        places == len(images), f"it has {len(images)} image(s), but its text has places for {places}.{advice}"
    )
    waiting = iter(images)
    return [image if image else next(waiting) for image in named_images]


def _cut_at_placeholders(part: dict[str, Any], images: list[Any]) -> Iterator[dict[str, Any]]:
    text = part["text"]
    # In a row without images, "the <image> tag" is text. At the text's edge it stands for a lost image.
    names_a_file = any(match["file"] for match in _PLACEHOLDER.finditer(text))
    if not (images or names_a_file or _PLACEHOLDER_AT_AN_EDGE.search(text)):
        yield part
        return
    start = 0
    for match in _PLACEHOLDER.finditer(text):
        if match.start() > start:
            yield _make_text_part(text[start : match.start()])
        number = match["number"] or match["phi_number"]
        yield {"type": "image", "image": match["file"], "number": int(number) if number else None}
        start = match.end()
    if start < len(text) or not start:
        yield _make_text_part(text[start:])
