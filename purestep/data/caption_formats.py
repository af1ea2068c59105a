"""Reads caption files: COCO, Karpathy, Flickr8k's token file, and tables of image and caption."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from purestep.core.errors import UserError, require, some
from purestep.data.files import numbered_lines, parse_json, read_text
from purestep.data.tables import Row, delimited_rows, json_items, json_lines, object_rows

_FILE = ("file_name", "filename", "image", "image_name", "image_path", "image_file", "img", "file", "path")
_CAPTION = ("caption", "captions", "comment", "text", "sentence", "sentences", "description")
_COLUMNS = {
    "file": (*_FILE, "image_id", "id"),
    "id": ("image_id",),
    "caption": _CAPTION,
    "split": ("split",),
}
_REQUIRED = ("file", "caption")
_SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TOKEN_LINE = re.compile(r'\s*"?([^\t,;]+?)#\d+"?[\t ]+([^\t]*)\s*$')
_SPREADSHEET_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".token")


@dataclass(slots=True)
class Entry:
    """One image and its captions. `split` is None where the file doesn't say."""

    id: int | str
    file: str
    captions: list[str]
    split: str | None = None


def read_captions(path: Path) -> list[Entry]:
    """The entries of an annotation file, or of the ones that a folder holds."""
    require(path.exists(), f"{path} doesn't exist.")
    if not path.is_dir():
        return _read_file(path)
    files = _annotation_files(path)
    entries = []
    for file in files:
        for entry in _read_file(file):
            if len(files) > 1 and entry.split is None:
                entry.split = _split_in_name(file)
            entries.append(entry)
    return entries


def _annotation_files(folder: Path) -> list[Path]:
    """The one caption file in a folder, or its files for the different splits."""
    places = [folder, *(child for child in sorted(folder.iterdir()) if _may_hold_annotations(child))]
    candidates = [
        file
        for place in places
        for file in sorted(place.iterdir())
        if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not file.name.startswith(".")
    ]
    files = [file for file in candidates if _is_named_like_captions(file)] or [
        file for file in candidates if not re.search(r"readme|licen[cs]e|images\.txt", file.name.lower())
    ]
    require(
        files, f"{folder} holds no caption file (COCO or Karpathy JSON, Flickr8k tokens, CSV, TSV or JSONL)."
    )
    splits = [_split_in_name(file) for file in files]
    require(
        len(files) == 1 or (None not in splits and len(set(splits)) == len(files)),
        f"{folder} holds several files that could be the captions: {some([file.name for file in files])}. "
        "Give the path of one of them.",
    )
    return files


def _may_hold_annotations(path: Path) -> bool:
    return (path.name.lower() == "annotations" or path.name.lower().endswith("_text")) and path.is_dir()


def _is_named_like_captions(file: Path) -> bool:
    name = file.name.lower()
    return "lemma" not in name and bool(re.search(r"caption|token|^dataset|^metadata", name))


def _split_in_name(file: Path) -> str | None:
    words = re.findall(r"[a-z]+", file.name.lower().replace("images", ""))
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _read_file(path: Path) -> list[Entry]:
    text = read_text(path)
    require(text.strip(), f"{path} is empty.")
    start = text.lstrip()[:1000]
    if start[0] in "[{" or ".json" in path.suffixes or ".jsonl" in path.suffixes:
        entries = _read_json(text, path)
    elif _TOKEN_LINE.match(start.partition("\n")[0]):
        entries = _read_flickr_tokens(text, path)
    else:
        entries = _grouped(delimited_rows(text, path, _COLUMNS, _REQUIRED))
    require(entries, f"{path} holds no captions.")
    return entries


def _read_json(text: str, path: Path) -> list[Entry]:
    first, _, rest = text.strip().partition("\n")
    if first.rstrip().endswith("}") and rest.lstrip().startswith("{") and first.startswith("{"):
        return _grouped(object_rows(json_lines(text, path), _COLUMNS, _REQUIRED))
    document = parse_json(text, path)
    if isinstance(document, list):
        return _grouped(object_rows(json_items(document, str(path)), _COLUMNS, _REQUIRED))
    require(isinstance(document, dict), f"{path} should hold a JSON list or object.")
    if "annotations" in document:
        return _grouped(_coco_rows(document, path))
    if "images" in document:
        return _grouped(_karpathy_rows(document, path))
    if any(key.lower() in _CAPTION for key in document):  # JSONL of a single line.
        return _grouped(object_rows([(f"{path}, line 1", document)], _COLUMNS, _REQUIRED))
    return _grouped(
        (f"{path}, key {key!r}", {"file": key, "caption": value}) for key, value in document.items()
    )


def _coco_rows(document: dict[str, Any], path: Path) -> Iterator[Row]:
    images = json_items(document.get("images", []), f"{path}: images")
    files: dict[str, Any] = {}
    for where, image in object_rows(images, {"id": ("id",), "file": _FILE}, ["id"]):
        name, file = str(image["id"]), image.get("file", image["id"])
        require(files.setdefault(name, file) == file, f"{where}: two images have the id {name}.")
    annotations = json_items(document["annotations"], f"{path}: annotations")
    for where, row in object_rows(annotations, {"id": ("image_id",), "caption": _CAPTION}, ["id", "caption"]):
        if files and str(row["id"]) not in files:
            raise UserError(f"{where}: the image_id {row['id']!r} is not among the images.")
        row["file"] = files.get(str(row["id"]), row["id"])
        yield where, row


def _karpathy_rows(document: dict[str, Any], path: Path) -> Iterator[Row]:
    columns = {**_COLUMNS, "id": ("cocoid", "imgid"), "folder": ("filepath",)}
    for where, row in object_rows(json_items(document["images"], f"{path}: images"), columns, _REQUIRED):
        if row.get("folder"):
            row["file"] = f"{row['folder']}/{row['file']}"
        if isinstance(row["caption"], list):
            row["caption"] = [_karpathy_text(sentence) for sentence in row["caption"]]
        yield where, row


def _karpathy_text(sentence: Any) -> Any:
    if not isinstance(sentence, dict):
        return sentence
    return sentence.get("raw") or " ".join(map(str, sentence.get("tokens") or ())) or None


def _read_flickr_tokens(text: str, path: Path) -> list[Entry]:
    def rows() -> Iterator[Row]:
        for number, line in numbered_lines(text):
            match = _TOKEN_LINE.match(line)
            if match is None:
                raise UserError(f"{path}, line {number}: expected IMAGE#NUMBER, a tab, and the caption.")
            quoted = _SPREADSHEET_QUOTED.fullmatch(match[2].strip())
            caption = quoted[1].replace('""', '"') if quoted else match[2]
            yield f"{path}, line {number}", {"file": match[1], "caption": caption}

    entries = _grouped(rows())
    splits: dict[str, str] = {}
    for listing in sorted(path.parent.glob("*[iI]mages.txt")):
        if split := _split_in_name(listing):
            for number, line in numbered_lines(read_text(listing)):
                known = splits.setdefault(line.strip(), split)
                require(
                    known == split, f"{listing}, line {number}: {line.strip()} is also in the {known} list."
                )
    if not splits:
        return entries
    uncaptioned = sorted(splits.keys() - {entry.file for entry in entries})
    require(
        not uncaptioned, f"The split lists name images that {path} has no caption for: {some(uncaptioned)}."
    )
    return [Entry(e.id, e.file, e.captions, splits[e.file]) for e in entries if e.file in splits]


def _grouped(rows: Iterable[Row]) -> list[Entry]:
    """One entry per image, from rows that each hold one caption or a list of them."""
    entries: dict[str, Entry] = {}
    for where, row in rows:
        file, captions = row["file"], row["caption"]
        if type(file) not in (str, int) or not str(file).strip():
            raise UserError(f"{where}: the image should be a file name or an id, not {file!r}.")
        captions = captions if isinstance(captions, list) else [captions]
        if not captions or not all(isinstance(caption, str) for caption in captions):
            raise UserError(f"{where}: the caption should be text, not {row['caption']!r}.")
        name = str(file).strip().replace("\\", "/")
        split = _named_split(row.get("split"), where)
        if name not in entries:
            identifier = row.get("id") if type(row.get("id")) in (str, int) and row["id"] != "" else name
            entries[name] = Entry(identifier, name, [], split)  # type: ignore[arg-type]
        elif entries[name].split != split:
            raise UserError(f"{where}: {name} is in two splits, {entries[name].split} and {split}.")
        entries[name].captions += [" ".join(caption.split()) for caption in captions]
    return list(entries.values())


def _named_split(value: Any, where: str) -> str | None:
    if value is None or value == "":
        return None
    split = _SPLITS.get(str(value).strip().lower())
    if split is None:
        raise UserError(f"{where}: the split {value!r} is not train, val or test.")
    return split
