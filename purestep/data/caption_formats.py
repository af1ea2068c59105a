"""Reads captions: COCO, Karpathy, Flickr8k's token file, tables, and a text file beside each image."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purestep.core.errors import UserError, require
from purestep.data.coco import coco_rows
from purestep.data.entries import (
    IMAGE_COLUMNS,
    Annotations,
    as_list,
    grouped,
    read_by_split,
    split_of_folder,
    stem,
    text_of,
)
from purestep.data.files import numbered_lines, read_text
from purestep.data.images import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables import Row, Table, json_items, object_rows

_CAPTION = ("caption", "captions", "comment", "text", "sentence", "sentences", "description")
_COLUMNS = {**IMAGE_COLUMNS, "caption": _CAPTION, "regions": ("frcnn",)}
_REQUIRED = ("file", "caption")
_TOKEN_LINE = re.compile(r'\s*"?([^\t,;]+?)#\d+"?[\t ]+([^\t]*)\s*$')
_SPREADSHEET_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_captions(path: Path) -> Annotations:
    """An annotation file, or those that a folder holds. The items are the captions."""
    if path.is_dir() and (beside := _texts_beside_images(path)):
        return grouped("text files", _text_file_rows(path, beside), _captions)
    return read_by_split(
        path, _read_file, r"^(?!.*lemma)(.*caption|.*token|.*frcnn|dataset|metadata)", "captions"
    )


def _captions(row: dict[str, Any]) -> list[str]:
    captions = [text_of(caption, "caption") for caption in as_list(row["caption"])]
    return [" ".join(captions)] if row.get("regions") else captions  # VL-BERT's index lists the words.


def _read_file(path: Path) -> Annotations:
    table = Table.read(path)
    document = table.document
    if isinstance(document, dict) and "annotations" in document:
        annotations = grouped("coco", coco_rows(document, path, {"caption": _CAPTION}), _captions)
    elif isinstance(document, dict) and "images" in document:
        annotations = grouped("karpathy", _karpathy_rows(document, path), _captions)
    elif isinstance(document, dict) and not any(key.lower() in _CAPTION for key in document):
        rows = ((f"{path}, key {key!r}", {"file": key, "caption": value}) for key, value in document.items())
        annotations = grouped("json", rows, _captions)
    elif table.format == "csv" and _TOKEN_LINE.match(table.text.lstrip()[:1000].partition("\n")[0]):
        annotations = grouped("flickr8k", _token_rows(table.text, path), _captions)
    else:
        annotations = grouped(table.format, table.rows(_COLUMNS, _REQUIRED), _captions)
    require(annotations.entries or annotations.broken, f"{path} holds no captions.")
    return annotations


def _karpathy_rows(document: dict[str, Any], path: Path) -> Iterator[Row]:
    columns = {**_COLUMNS, "id": ("cocoid", "imgid"), "folder": ("filepath",)}
    for where, row in object_rows(json_items(document["images"], f"{path}: images"), columns, _REQUIRED):
        if isinstance(row, dict):
            if row.get("folder"):
                row["file"] = f"{row['folder']}/{row['file']}"
            row["caption"] = [_karpathy_text(sentence) for sentence in as_list(row["caption"])]
        yield where, row


def _karpathy_text(sentence: Any) -> Any:
    if not isinstance(sentence, dict):
        return sentence
    return sentence.get("raw") or " ".join(map(str, as_list(sentence.get("tokens") or []))) or None


def _token_rows(text: str, path: Path) -> Iterator[Row]:
    for number, line in numbered_lines(text):
        where = f"{path}, line {number}"
        if match := _TOKEN_LINE.match(line):
            quoted = _SPREADSHEET_QUOTED.fullmatch(match[2].strip())
            yield where, {"file": match[1], "caption": quoted[1].replace('""', '"') if quoted else match[2]}
        else:
            yield where, UserError("expected IMAGE#NUMBER, a tab, and the caption.")


def _texts_beside_images(folder: Path) -> dict[str, str | None]:
    """For each image its text file, if most images have one."""
    files = list(files_below(folder, (*IMAGE_SUFFIXES, ".txt"), SEARCH_DEPTH))
    texts = {file[:-4]: file for file in files if file.lower().endswith(".txt")}
    beside = {file: texts.get(stem(file)) for file in files if not file.lower().endswith(".txt")}
    return beside if 2 * sum(map(bool, beside.values())) > len(beside) else {}


def _text_file_rows(folder: Path, beside: dict[str, str | None]) -> Iterator[Row]:
    for image, text in beside.items():
        name = Path(image).relative_to(folder)
        try:
            require(text, "it has no .txt file beside it.")
            captions = [line for _, line in numbered_lines(read_text(Path(str(text))))]
        except UserError as error:
            yield image, error
        else:
            split = split_of_folder(name.parts[0])
            yield image, {"file": name.as_posix(), "caption": captions or "", "split": split}
