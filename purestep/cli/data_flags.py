"""The flags that state how data is read. Each stands for the setting of `Data` with its name."""

import argparse
import os
import re
from typing import Any

_FLAGS = {
    "files": ("NAME,...", "the annotation files or shards in the folder; * stands for anything"),
    "format": ("NAME", "such as csv, jsonl, parquet, webdataset or 'class folders'"),
    "encoding": ("NAME", "of text files, such as cp1251 or shift_jis"),
    "sheet": ("NAME", "of an Excel workbook"),
    "columns": ("FIELD=NAME,...", "such as image=img_id,caption=alt_text"),
    "split_names": ("SPLIT=NAME,...", "such as train=fold1,train=fold2,val=fold3"),
    "split_by": ("image|row", "row allows one image in several splits"),
    "label_separator": ("TEXT", "between several labels in a cell: a character, space, comma or none"),
    "labels_per_image": ("one|several", "what it means that a table lists an image with two labels"),
    "label_case": ("keep|ignore", "whether cat and Cat are two classes"),
    "decimal_mark": ("point|comma|none", "of the numbers in columns for rewards; none keeps 1,234 as text"),
    "join": ("FILE:KEY", "a table whose columns are added to the rows with the same key"),
    "image_path": ("PATTERN", "each image's path, with columns in braces, such as '{split}/{id}/{image}'"),
    "image_bits": ("N", "how many bits the 16-bit images use, such as 12"),
    "image_dir": ("DIR", "where the images lie, if not below the annotations"),
}


def add_reading_flags(parser: argparse.ArgumentParser, with_images: bool = True) -> None:
    group = parser.add_argument_group("how the data is read (default: told from the data)")
    for name, (metavar, text) in _FLAGS.items():
        if name in ("files", "columns", "split_names"):
            parse = _names if name == "files" else _pairs
            group.add_argument(f"--{name}", type=parse, action="extend", metavar=metavar, help=text)
        elif with_images or name not in ("image_dir", "image_bits"):
            group.add_argument(
                f"--{name}", type=int if name == "image_bits" else str, metavar=metavar, help=text
            )


def reading_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. An empty flag takes back what a gin file or a stored run has stated."""
    given = {name: value for name in _FLAGS if (value := getattr(arguments, name, None)) is not None}
    for name in given.keys() & {"columns", "split_names"}:
        pairs = given[name]
        given[name] = {key: [value for own, value in pairs if own == key] for key, _ in pairs}
    if given.get("image_dir"):
        given["image_dir"] = os.path.abspath(os.path.expanduser(given["image_dir"]))
    return {name: value if name == "files" else value or None for name, value in given.items()}


def reading_bindings(arguments: argparse.Namespace) -> list[str]:
    return [f"Data.{name}={value!r}" for name, value in reading_settings(arguments).items()]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(text: str) -> list[tuple[str, str]]:
    """A comma that no `=` follows is part of a name."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,]*=)", text) if part]
    if not all(mark for _, mark, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} should be pairs such as image=img_id,caption=alt_text")
    return [(key.strip(), name.strip()) for key, _, name in pairs]
