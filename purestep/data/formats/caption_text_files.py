"""Reads a folder in which each image has a text file beside it, with a caption on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from purestep.data.formats.annotation_files import list_annotation_files
from purestep.data.formats.caption_formats import LIKELY_NAMES, group_captions
from purestep.data.formats.entries import Annotations, is_image_name, strip_image_suffix
from purestep.data.images.file_search import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.columns import Row, RowError
from purestep.data.tables.plan import Plan
from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import numbered_lines

# For the path of each image, that of its text file, or None if it has none.
_TextFiles = dict[str, str | None]


def read_caption_text_files(path: Path, plan: Plan) -> Annotations | None:
    """Reads the folder at `path` by the `plan`, or returns None if its captions aren't in such files."""
    settings = plan.settings
    suffixes = [".txt", ".caption"]
    if settings.files:
        suffixes = [suffix for suffix in suffixes if f"*{suffix}" in settings.files]
    if settings.columns_of("caption"):
        return None
    if not (suffixes and archives.is_dir(path) and plan.allows_format("text files")):
        return None

    files = list(files_below(path, (*IMAGE_SUFFIXES, *suffixes), SEARCH_DEPTH))
    by_suffix = {}
    for suffix in suffixes:
        if text_files := _pair_images_with_texts(files, suffix, plan):
            by_suffix[suffix] = text_files
    if not by_suffix:
        return None
    if not (settings.format or settings.files):  # Unless that is stated, a likely table of captions wins.
        paired = {file for text_files in by_suffix.values() for file in text_files.values()}
        others = [file for file in list_annotation_files(path, plan) if str(file) not in paired]
        if any(re.search(LIKELY_NAMES, file.name.lower()) for file in others):
            return None
    if len(by_suffix) > 1:
        flags = [f"--files=*{suffix}" for suffix in by_suffix]
        plan.add_doubt(f"The images in {path} have two text files each.", flags)
    return group_captions("text files", _read_rows(path, next(iter(by_suffix.values())), plan), plan)


def _pair_images_with_texts(files: list[str], suffix: str, plan: Plan) -> _TextFiles:
    """Returns each image's text file with that suffix, or nothing unless most images have one."""
    texts_by_name = {file[: -len(suffix)]: file for file in files if file.lower().endswith(suffix)}
    text_files: _TextFiles = {}
    for file in files:
        if is_image_name(file):  # The text of photo.jpg is in photo.txt or in photo.jpg.txt.
            text_files[file] = texts_by_name.get(strip_image_suffix(file)) or texts_by_name.get(file)
    paired = [text for text in text_files.values() if text]
    if not (2 * len(paired) > len(text_files) or (paired and plan.settings.format)):
        return {}

    # A text that is named like the others, apart from its digits, has lost its image.
    paired_texts = set(paired)
    shapes = {re.sub(r"\d+", "0", text) for text in paired_texts}
    for name, text in texts_by_name.items():
        if text not in paired_texts and re.sub(r"\d+", "0", text) in shapes:
            text_files[name] = text
    return text_files


def _read_rows(folder: Path, text_files: _TextFiles, plan: Plan) -> Iterator[Row]:
    has_splits = False
    for image, text_file in text_files.items():
        name = Path(image).relative_to(folder)
        splits = (plan.settings.split_of_folder(part) for part in name.parts[:-1])
        row = {"file": name.as_posix(), "split": next((split for split in splits if split), None)}
        if row["split"]:
            has_splits = True
        try:
            text = plan.read_text(Path(text_file)) if text_file else ""
        except UserError as error:
            yield image, RowError(error, row)
        else:
            yield image, row | {"caption": [line for _, line in numbered_lines(text)]}
    if has_splits:
        plan.splits_from.append("the names of the folders")
