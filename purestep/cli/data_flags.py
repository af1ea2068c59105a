"""The flags that state how data is read. Each stands for the setting of `Data` with its name."""

import argparse
import dataclasses
import os
import re
from typing import Any

from purestep.data.tables.reading_settings import ReadingSettings

# The one setting that `Data` takes by position, `image_dir`, comes last among the flags.
_SETTINGS = sorted(dataclasses.fields(ReadingSettings), key=lambda setting: not setting.kw_only)


def add_data_flags(parser: argparse.ArgumentParser, with_images: bool = True) -> None:
    """Adds a flag for each field of `ReadingSettings`.

    Args:
        parser: the command's parser.
        with_images: False leaves out the flags that only matter to a command that opens images.
    """
    options_by_form: dict[str, dict[str, Any]] = {
        "text": {},
        "number": {"type": int},
        "names": {"type": _parse_names, "action": "extend"},
        "pairs": {"type": _parse_pairs, "action": "extend"},
    }
    group = parser.add_argument_group("how the data is read (default: told from the data)")
    for setting in _SETTINGS:
        flag = setting.metadata
        if with_images or not flag["needs_images"]:
            options = options_by_form[flag["form"]]
            group.add_argument(f"--{setting.name}", metavar=flag["metavar"], help=flag["help"], **options)


def collect_data_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings of `Data` for which `arguments` hold a flag.

    An empty flag takes back what a gin file or a stored run has stated.
    """
    values = {}
    for setting in _SETTINGS:
        value = getattr(arguments, setting.name, None)
        if value is None:
            continue
        form = setting.metadata["form"]
        if not value and form != "names":
            value = None
        elif form == "pairs":
            value = _group_by_key(value)
        elif setting.name == "image_dir":
            value = os.path.abspath(os.path.expanduser(value))  # noqa: PTH100, PTH111 (links stay as given)
        values[setting.name] = value
    return values


def make_data_bindings(arguments: argparse.Namespace) -> list[str]:
    """Returns a gin binding for each flag in `arguments` that says how the data is read."""
    return [f"Data.{name}={value!r}" for name, value in collect_data_settings(arguments).items()]


def _group_by_key(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    names_by_key: dict[str, list[str]] = {}
    for key, name in pairs:
        names_by_key.setdefault(key, []).append(name)
    return names_by_key


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_pairs(text: str) -> list[tuple[str, str]]:
    """Splits "a=b,c=d" into pairs. A comma that no `=` follows is part of a name."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,]*=)", text) if part]
    if not all(mark for _, mark, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} should be pairs such as image=img_id,caption=alt_text")
    return [(key.strip(), name.strip()) for key, _, name in pairs]
