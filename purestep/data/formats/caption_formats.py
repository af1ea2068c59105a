"""Turns a table into captions: a plain table, COCO's or Karpathy's JSON, or Flickr8k's token file.

An item is a caption's text. From here the annotations go back to `Data.load`, which finds their images and
divides them into splits.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from purestep.data.formats.coco import read_coco_images, read_coco_rows
from purestep.data.formats.entries import (
    IMAGE_COLUMNS,
    Annotations,
    as_list,
    group_rows,
    is_image_name,
    text_of,
)
from purestep.data.tables.columns import OTHER, Row, find_columns, object_rows
from purestep.data.tables.csv_rows import LINES_ABOVE_HEADER, unquote_cell
from purestep.data.tables.json_rows import json_items
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table
from purestep.utils.errors import UserError, require
from purestep.utils.files import numbered_lines

# A file with such a name is taken for the captions before any other.
LIKELY_NAMES = r"^(?!.*lemma)(.*caption|.*token|.*frcnn|dataset|metadata)"
_CAPTION_COLUMNS = ("caption", "captions", "comment", "text", "sentence", "sentences", "description")
_COLUMNS = {**IMAGE_COLUMNS, "caption": _CAPTION_COLUMNS, "regions": ("frcnn",)}
_REQUIRED = ("file", "caption")
_TOKEN_LINE = re.compile(r'\s*"?([^\t,;]+?)#\d+"?[\t ]+([^\t]*)\s*$')
_TAGGED_NAME = re.compile(r"(.*?)(#[A-Za-z][\w-]*)?")
_REJECTIONS = ("is_rejected", "is_precanned")  # VizWiz's spam, and its stock sentence for a poor picture


def read_caption_table(table: Table) -> Annotations:
    """Returns the captions in a `table`, grouped by image."""
    document = table.document
    plan = table.plan
    if isinstance(document, dict) and document.get("annotations", []) != []:
        annotations = _read_coco(document, table.path, plan)
    elif isinstance(document, dict) and "images" in document:
        annotations = _read_list_of_images(document, table.path, plan)
    elif first_line := _find_first_token_line(table):
        annotations = group_captions("flickr8k", _read_token_rows(table, first_line), plan)
    else:  # a plain table, such as a CSV file with the columns image and caption
        annotations = group_captions(table.format, table.rows(_COLUMNS | {OTHER: ()}, _REQUIRED), plan)
    require(annotations.entries or annotations.broken, f"{table.path} holds no captions.")
    return annotations


def group_captions(format: str, rows: Iterable[Row], plan: Plan) -> Annotations:
    """Returns annotations with each image's captions.

    Args:
        format: the format's name.
        rows: each has a "file", and under "caption" a text, a list of texts or None.
        plan: says whether the captions keep their white space.
    """

    def captions_of(row: dict[str, Any]) -> list[str]:
        values = [] if row["caption"] is None else as_list(row["caption"])
        captions = [text_of(value, "caption", as_written=plan.as_written) for value in values]
        return [" ".join(captions)] if row.get("regions") else captions  # VL-BERT's index lists the words.

    # The rows of one image become one `Entry`, whose items are all their captions, with tidied spaces.
    return group_rows(format, rows, captions_of, plan)


def _read_coco(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    columns = {"caption": _CAPTION_COLUMNS, **{name: (name,) for name in _REJECTIONS}}
    rows: list[Row] = []
    annotated_ids = set()
    rejected = 0
    for where, row in read_coco_rows(document, path, columns, plan):
        if isinstance(row, dict):
            annotated_ids.add(str(row["id"]))
            if any(map(row.get, _REJECTIONS)):
                rejected += 1
                continue
        rows.append((where, row))
    if rejected:
        plan.add_note(f"{rejected:,} caption(s) of {path.name} are left out as {' or '.join(_REJECTIONS)}.")
    # An image that no annotation names is listed with those whose caption is blank.
    for image_id, image in read_coco_images(document, path).items():
        if image_id not in annotated_ids:
            rows.append((str(path), image | {"caption": None}))
    return group_captions("coco", rows, plan)


def _read_list_of_images(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    """Reads Karpathy's images, which hold their captions, or those of COCO's test files, which have none."""
    images = json_items(document["images"], f"{path}: images")
    layouts = {tuple(image) for _, image in images if isinstance(image, dict)}
    if layouts and all(
        "id" in keys and "caption" not in find_columns(keys, _COLUMNS, plan) for keys in layouts
    ):
        rows = ((str(path), image) for image in read_coco_images(document, path).values())
        annotations = group_rows("coco", rows, lambda row: [], plan)
        annotations.is_unlabelled = True
        plan.add_note(f"{path.name} lists images without captions, so it gives predictions but no scores.")
        return annotations
    columns = {**_COLUMNS, "id": ("cocoid", "imgid"), "folder": ("filepath",)}
    karpathy_rows = object_rows(images, columns, _REQUIRED, plan, path)
    return group_captions("karpathy", _convert_karpathy_rows(karpathy_rows), plan)


def _convert_karpathy_rows(rows: Iterable[Row]) -> Iterator[Row]:
    for where, row in rows:
        if isinstance(row, dict):
            if row.get("folder"):
                row["file"] = f"{row['folder']}/{row['file']}"
            row["caption"] = [_text_of_sentence(sentence) for sentence in as_list(row["caption"])]
        yield where, row


def _text_of_sentence(sentence: Any) -> Any:
    if not isinstance(sentence, dict):
        return sentence
    if sentence.get("raw"):
        return sentence["raw"]
    tokens = as_list(sentence.get("tokens") or [])
    return " ".join(map(str, tokens)) or None


def _replace_no_break_spaces(text: str) -> str:
    """Returns the text with plain spaces, since either kind may stand between a name and its caption."""
    return text.replace("\xa0", " ")


def _find_first_token_line(table: Table) -> int | None:
    """Returns the number of the first line below any title, if the table is like Flickr8k's token file."""
    # A token file has no columns, but `--columns=caption=#en` chooses among its tags.
    settings = table.plan.settings
    tags = settings.columns_of("caption") or []
    states_only_tags = set(settings.columns or ()) <= {"caption"} and all(tag.startswith("#") for tag in tags)
    if table.format != "csv" or not states_only_tags:
        return None
    lines = _replace_no_break_spaces(table.text[:20_000]).split("\n")[:LINES_ABOVE_HEADER]
    for number, line in enumerate(lines, 1):
        if _TOKEN_LINE.match(line):
            is_below_header = number > 1 and table.has_fields({name: _COLUMNS[name] for name in _REQUIRED})
            return None if is_below_header else number
    return None


def _read_token_rows(table: Table, first_line: int) -> Iterator[Row]:
    """Yields the rows of lines such as "cat.jpg#0<TAB>A cat.", or with a tag, "cat.jpg#en#0<TAB>A cat."."""
    plan = table.plan
    wanted_tags = plan.settings.columns_of("caption")
    tags = set()
    for number, line in numbered_lines(_replace_no_break_spaces(table.text)):
        if number < first_line:
            plan.pass_over(f"what stands above line {first_line} of {table.path.name}")
            continue
        where = f"{table.path}, line {number}"
        match = _TOKEN_LINE.match(line)
        tagged_name = _TAGGED_NAME.fullmatch(match[1]) if match else None
        if not (match and tagged_name):
            yield where, UserError("expected IMAGE#NUMBER, a tab, and the caption.")
            continue
        file = tagged_name[0]
        tag = tagged_name[2]
        if tag and not is_image_name(file):
            file = tagged_name[1]
            tags.add(tag)
        is_wanted = not wanted_tags or tag in wanted_tags
        yield where, {"file": file, "caption": unquote_cell(match[2].strip()) if is_wanted else None}

    if wanted_tags:
        require(tags >= set(wanted_tags), f"{table.path} has the tags {sorted(tags)}, and not {wanted_tags}.")
        plan.columns["caption"] = wanted_tags
    elif len(tags) > 1:
        pairs = [f"caption={tag}" for tag in sorted(tags)]
        plan.add_doubt(
            f"The captions of {table.path} have several tags, which could be languages. Use one, or all?",
            [f"--columns={choice}" for choice in (*pairs[:10], ",".join(pairs))],
        )
