"""Reads captions: COCO, Karpathy, Flickr8k's token file, tables, and a text file beside each image."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from purestep.data.formats.annotation_files import annotation_files, read_by_split
from purestep.data.formats.coco import coco_files, coco_rows
from purestep.data.formats.entries import IMAGE_COLUMNS, Annotations, as_list, grouped, stem, text_of
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.columns import OTHER, Row, RowError, find_columns, object_rows
from purestep.data.tables.csv_rows import LINES_ABOVE_HEADER, unquoted
from purestep.data.tables.plan import Plan
from purestep.data.tables.table import Table, json_items
from purestep.utils import archives
from purestep.utils.errors import UserError, require
from purestep.utils.files import numbered_lines

_CAPTION = ("caption", "captions", "comment", "text", "sentence", "sentences", "description")
_COLUMNS = {**IMAGE_COLUMNS, "caption": _CAPTION, "regions": ("frcnn",)}
_REQUIRED = ("file", "caption")
_TOKEN_LINE = re.compile(r'\s*"?([^\t,;]+?)#\d+"?[\t ]+([^\t]*)\s*$')
_TAGGED = re.compile(r"(.*?)(#[A-Za-z][\w-]*)?")
_LIKELY = r"^(?!.*lemma)(.*caption|.*token|.*frcnn|dataset|metadata)"
_REJECTIONS = ("is_rejected", "is_precanned")  # VizWiz's spam, and its stock sentence for a poor picture


def read_text_files(path: Path, plan: Plan) -> Annotations | None:
    """A folder with a text file of captions beside each image."""
    stated = plan.stated
    suffixes = [suffix for suffix in (".txt", ".caption") if not stated.files or f"*{suffix}" in stated.files]
    if not (suffixes and archives.is_dir(path) and plan.allows("text files")) or stated.columns_of("caption"):
        return None
    files = list(files_below(path, (*IMAGE_SUFFIXES, *suffixes), SEARCH_DEPTH))
    found = {suffix: own for suffix in suffixes if (own := _texts_beside_images(files, suffix, plan))}
    texts = {text for own in found.values() for text in own.values()}
    others = (file.name.lower() for file in annotation_files(path, plan) if str(file) not in texts)
    if not found or (
        any(re.search(_LIKELY, name) for name in others) and not (stated.format or stated.files)
    ):
        return None
    if len(found) > 1:
        plan.doubt(
            f"The images in {path} have two text files each.", (f"--files=*{suffix}" for suffix in found)
        )
    return grouped(
        "text files", _text_file_rows(path, next(iter(found.values())), plan), partial(_captions, plan), plan
    )


def read_caption_files(path: Path, plan: Plan) -> Annotations:
    """An annotation file, or those that a folder holds. The items are the captions."""
    return read_by_split(path, _read_table, _LIKELY, plan)


def _captions(plan: Plan, row: dict[str, Any]) -> list[str]:
    given = [] if row["caption"] is None else as_list(row["caption"])
    captions = [text_of(caption, "caption", as_written=plan.as_written) for caption in given]
    return [" ".join(captions)] if row.get("regions") else captions  # VL-BERT's index lists the words.


def _read_table(table: Table) -> Annotations:
    document, plan = table.document, table.plan
    if isinstance(document, dict) and document.get("annotations", []) != []:
        annotations = _read_coco(document, table.path, plan)
    elif isinstance(document, dict) and "images" in document:
        annotations = _read_images(document, table.path, plan)
    elif table.format == "csv" and _states_only_tags(plan) and (first := _first_token_line(table)):
        annotations = grouped("flickr8k", _token_rows(table, first), partial(_captions, plan), plan)
    else:
        annotations = grouped(
            table.format, table.rows(_COLUMNS | {OTHER: ()}, _REQUIRED), partial(_captions, plan), plan
        )
    require(annotations.entries or annotations.broken, f"{table.path} holds no captions.")
    return annotations


def _read_coco(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    marks = {name: (name,) for name in _REJECTIONS}
    rows = list(coco_rows(document, path, {"caption": _CAPTION, **marks}, plan))
    used = {str(row["id"]) for _, row in rows if isinstance(row, dict)}
    count = len(rows)
    rows = [(where, row) for where, row in rows if not (isinstance(row, dict) and any(map(row.get, marks)))]
    if count > len(rows):
        plan.note(f"{count - len(rows):,} caption(s) of {path.name} are left out as {' or '.join(marks)}.")
    # An image that no annotation names is listed with those whose caption is blank.
    rows += [
        (str(path), x | {"caption": None}) for key, x in coco_files(document, path).items() if key not in used
    ]
    return grouped("coco", rows, partial(_captions, plan), plan)


def _read_images(document: dict[str, Any], path: Path, plan: Plan) -> Annotations:
    """Karpathy's images hold their captions. Those of COCO's test files have none."""
    images = json_items(document["images"], f"{path}: images")
    layouts = {tuple(image) for _, image in images if isinstance(image, dict)}
    if layouts and not any(
        "caption" in find_columns(keys, _COLUMNS, plan) or "id" not in keys for keys in layouts
    ):
        rows = ((str(path), image) for image in coco_files(document, path).values())
        annotations = grouped("coco", rows, lambda row: [], plan)
        annotations.is_unlabelled = True
        plan.note(f"{path.name} lists images without captions, so it gives predictions but no scores.")
        return annotations
    columns = {**_COLUMNS, "id": ("cocoid", "imgid"), "folder": ("filepath",)}
    return grouped(
        "karpathy",
        map(_karpathy_row, object_rows(images, columns, _REQUIRED, plan, path)),
        partial(_captions, plan),
        plan,
    )


def _karpathy_row(pair: Row) -> Row:
    if isinstance(row := pair[1], dict):
        if row.get("folder"):
            row["file"] = f"{row['folder']}/{row['file']}"
        row["caption"] = [_karpathy_text(sentence) for sentence in as_list(row["caption"])]
    return pair


def _karpathy_text(sentence: Any) -> Any:
    if not isinstance(sentence, dict):
        return sentence
    return sentence.get("raw") or " ".join(map(str, as_list(sentence.get("tokens") or []))) or None


def _spaced(table: Table) -> str:
    """A no-break space may stand between a key and its caption too."""
    return table.text.replace("\xa0", " ")


def _first_token_line(table: Table) -> int | None:
    """Its number, if this is Flickr8k's token file. Lines above it are a title."""
    lines = enumerate(_spaced(table)[:20_000].split("\n")[:LINES_ABOVE_HEADER], 1)
    first = next((number for number, line in lines if _TOKEN_LINE.match(line)), None)
    is_below_header = first and first > 1 and table.has({name: _COLUMNS[name] for name in _REQUIRED})
    return None if is_below_header else first


def _states_only_tags(plan: Plan) -> bool:
    """A token file has no columns, but `--columns=caption=#en` chooses among its tags."""
    tags = plan.stated.columns_of("caption") or []
    return set(plan.stated.columns or ()) <= {"caption"} and all(tag.startswith("#") for tag in tags)


def _token_rows(table: Table, first: int) -> Iterator[Row]:
    tags, text, wanted = set(), _spaced(table), table.plan.stated.columns_of("caption")
    if any(number < first for number, _ in numbered_lines(text[:20_000])):
        table.plan.passed_over.append(f"what stands above line {first} of {table.path.name}")
    for number, line in dropwhile(lambda pair: pair[0] < first, numbered_lines(text)):
        where = f"{table.path}, line {number}"
        if (match := _TOKEN_LINE.match(line)) and (key := _TAGGED.fullmatch(match[1])):
            is_tag = key[2] and not key[0].lower().endswith(IMAGE_SUFFIXES)
            tags |= {key[2]} if is_tag else set()
            caption = unquoted(match[2].strip()) if not wanted or key[2] in wanted else None
            yield where, {"file": key[1] if is_tag else key[0], "caption": caption}
        else:
            yield where, UserError("expected IMAGE#NUMBER, a tab, and the caption.")
    if wanted:
        require(tags >= set(wanted), f"{table.path} has the tags {sorted(tags)}, and not {wanted}.")
        table.plan.columns["caption"] = wanted
    elif len(tags) > 1:
        pairs = [f"caption={tag}" for tag in sorted(tags)]
        table.plan.doubt(
            f"The captions of {table.path} have several tags, which could be languages. Use one, or all?",
            [f"--columns={choice}" for choice in (*pairs[:10], ",".join(pairs))],
        )


def _texts_beside_images(files: list[str], suffix: str, plan: Plan) -> dict[str, str | None]:
    """For each image its text file, if most images have one."""
    texts = {file[: -len(suffix)]: file for file in files if file.lower().endswith(suffix)}
    # The text of photo.jpg is in photo.txt or in photo.jpg.txt.
    beside = {
        file: texts.get(stem(file)) or texts.get(file)
        for file in files
        if file.lower().endswith(IMAGE_SUFFIXES)
    }
    count = sum(map(bool, beside.values()))
    if not (2 * count > len(beside) or (count and plan.stated.format)):
        return {}
    # A text that is named like the others, apart from its digits, has lost its image.
    paired = set(filter(None, beside.values()))
    shapes = {re.sub(r"\d+", "0", text) for text in paired}
    lost = (
        name for name, text in texts.items() if text not in paired and re.sub(r"\d+", "0", text) in shapes
    )
    return beside | {name: texts[name] for name in lost}


def _text_file_rows(folder: Path, beside: dict[str, str | None], plan: Plan) -> Iterator[Row]:
    splits = set()
    for image, text in beside.items():
        name = Path(image).relative_to(folder)
        splits.add(split := next(filter(None, map(plan.stated.split_of_folder, name.parts[:-1])), None))
        row = {"file": name.as_posix(), "split": split}
        try:
            captions = [line for _, line in numbered_lines(plan.text(Path(text)))] if text else []
        except UserError as error:
            yield image, RowError(error, row)
        else:
            yield image, row | {"caption": captions}
    plan.splits_from += ["the names of the folders"] * any(splits)
