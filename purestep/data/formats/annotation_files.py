"""Chooses the files that hold a folder's annotations, and tells their splits from their names."""

import re
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from purestep.data.containers.records import Container, may_hold_container
from purestep.data.formats.image_paths import holds_annotations
from purestep.data.formats.split_lists import IMAGE_LIST
from purestep.data.images.file_search import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.joins import find_joined_file
from purestep.data.tables.plan import Plan, join_flags
from purestep.data.tables.reading_settings import SPLIT_WORDS
from purestep.data.tables.table import UNREADABLE_SPREADSHEETS, Table
from purestep.data.tables.workbooks import WORKBOOK_SUFFIXES
from purestep.utils import archives
from purestep.utils.cache import cache_dir
from purestep.utils.errors import join_some, require

_TEXT_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".token")
_SUFFIXES = _TEXT_SUFFIXES + WORKBOOK_SUFFIXES + UNREADABLE_SPREADSHEETS
_CONTAINER_FORMATS = {".parquet": "parquet", ".arrow": "datasets"}
_ABOUT_THE_DATA = re.compile(r"\.|~\$|readme|licen[cs]e|dataset[-_](info|metadata)|metadata\.json$")
_ABOUT_A_CONTAINER = re.compile(r"(state|dataset_dict|.*_stats|_?info|sizes|id2label|label2id)\.json")


def choose_files(
    folder: Path, plan: Plan, likely_names: str = "", in_parts: bool = False
) -> dict[Path, str | None]:
    """Returns the files to read in a folder, each with the split that its name gives.

    They are those that `--files` names, or else the likely ones. A single file gets no split, since it is
    then the whole data set.

    Args:
        folder: the data set's folder.
        plan: has the user's settings.
        likely_names: a regular expression. If it is found in the names of some files, only those count.
        in_parts: whether a split may be spread over several files, as with questions on passages. Parquet and
            Arrow files then count too, and beside files that are named for splits all others are passed over.
            Otherwise each of several files must be named for another split.

    Raises:
        UserError: if there is no such file, or if it isn't clear which one is meant.
    """
    candidates = list_annotation_files(folder, plan)
    nothing = f"no file of {plan.kind}. The formats are listed in docs/reference/data.md"
    if in_parts:
        candidates = _list_parts(folder, candidates)
        nothing = "no JSON, JSONL, CSV, Excel or Parquet file"
    is_stated = bool(plan.settings.files)
    files = _find_stated_files(folder, plan) if is_stated else _find_likely(candidates, likely_names, plan)
    require(files, f"{folder} holds {nothing}.")

    splits_by_file: dict[Path, str | None] = dict.fromkeys(files)
    if len(files) > 1:
        splits_by_file = {file: _find_split(file, plan, in_parts) for file in files}
    if in_parts:
        if any(splits_by_file.values()) and not is_stated:
            splits_by_file = {file: split for file, split in splits_by_file.items() if split}
        plan.pass_over_files(file for file in candidates if file not in splits_by_file)
    elif len(files) > 1 and not is_stated:
        _require_one_file_per_split(splits_by_file, folder, plan)
    return splits_by_file


def choose_container(path: Path, plan: Plan, likely_names: str = "") -> Container | None:
    """Returns the container at a path, such as Parquet or tar files, if it is meant to be read.

    One that lies beside loose images and their annotations is passed over.

    Args:
        path: a file or a folder.
        plan: has the user's settings, and gets the files that are passed over.
        likely_names: a regular expression for the names of annotation files that win over a container.
    """
    settings = plan.settings
    if not may_hold_container(path):
        return None
    container = _find_container(path)
    if container is None or not archives.is_dir(path):
        return container
    if settings.files:
        wanted = set(_find_stated_files(path, plan))
        parts = [part for part in container.parts if part.path in wanted]
        plan.pass_over_files(part.path for part in container.parts if part.path not in wanted)
        return Container(container.format, parts) if parts else None

    rivals = [
        file for file in list_annotation_files(path, plan) if not _ABOUT_A_CONTAINER.fullmatch(file.name)
    ]
    if any(files_below(path, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        is_meant = container.format != "webdataset" and not rivals
    else:
        winning_names = re.compile(rf"{likely_names}|\.(csv|tsv|jsonl|xlsx)")
        is_meant = not any(winning_names.search(file.name.lower()) for file in rivals)
    if settings.has_format(container.format) or (is_meant and settings.format is None):
        plan.pass_over_files(rivals)
        return container
    plan.pass_over_files(part.path for part in container.parts)
    return None


def list_annotation_files(folder: Path, plan: Plan) -> list[Path]:
    """Returns the files that may hold annotations.

    Args:
        folder: they lie in this folder, in its folder "annotations", or in its folders for the splits.
        plan: has the user's names for the splits, and the file of `--join`, which doesn't count.
    """
    folders = [folder]
    for name in archives.list_folder(folder)[0]:
        if holds_annotations(folder / name) or plan.settings.split_of_folder(name):
            folders.append(folder / name)
    joined_file = find_joined_file(plan)
    files = []
    for parent in folders:
        for name in archives.list_folder(parent)[1]:
            if _may_hold_annotations(name) and parent / name != joined_file:
                files.append(parent / name)
    return files


def skip_wrapping_folders(path: Path) -> Path:
    """Returns the folder at or below `path` in which the data begins.

    A zip file mostly holds one folder with everything in it, and may itself be all that a folder holds.
    """
    while archives.is_dir(path):
        children = [child for child in archives.list_children(path) if not child.name.startswith(".")]
        if len(children) != 1 or not (archives.is_dir(children[0]) and archives.leads_into_zip(children[0])):
            break
        path = children[0]
    return path


def open_table(file: Path, plan: Plan) -> Table:
    """Opens a `file` as `Table.read` does with the `plan`, but also a single Parquet or Arrow file."""
    if file.suffix.lower() not in _CONTAINER_FORMATS:
        return Table.read(file, plan)
    from purestep.data.containers.parquet_and_arrow import read_parquet_or_arrow

    require(file.is_file(), f"{file} doesn't exist, or lies in a zip file, which has to be unpacked.")
    plan.files[file] = ""
    plan.format = _CONTAINER_FORMATS[file.suffix.lower()]
    return Table(
        file, plan.format, plan, objects=partial(read_parquet_or_arrow, file, file.name, cache_dir())
    )


def _find_container(path: Path) -> Container | None:
    from purestep.data.containers.detection import find_container

    return find_container(path, cache_dir())


def _may_hold_annotations(name: str) -> bool:
    if not name.lower().removesuffix(".gz").endswith(_SUFFIXES):
        return False
    return not (_ABOUT_THE_DATA.match(name.lower()) or IMAGE_LIST.fullmatch(name))


def _list_parts(folder: Path, annotation_files: list[Path]) -> list[Path]:
    container = _find_container(folder)
    if container and container.format == "datasets":
        return [part.path for part in container.parts]
    tables = [file for file in annotation_files if file.suffix.lower() != ".txt"]
    return [*tables, *sorted(folder.glob("*.parquet")), *sorted(folder.glob("*/*.parquet"))]


def _find_stated_files(folder: Path, plan: Plan) -> list[Path]:
    files = []
    for pattern in plan.settings.files:
        if archives.is_file(folder / pattern):
            matches = [folder / pattern]
        else:
            all_files = map(Path, files_below(folder, ("",), SEARCH_DEPTH))
            matches = [
                file for file in all_files if fnmatchcase(file.relative_to(folder).as_posix(), pattern)
            ]
        require(matches, f"--files (Data.files): {folder} holds no {pattern}.")
        files += matches
    return list(dict.fromkeys(files))


def _find_likely(candidates: list[Path], likely_names: str, plan: Plan) -> list[Path]:
    """Returns the candidates with likely names, and their siblings. Without any, all candidates count.

    A sibling, such as val.csv beside captions_train.csv, is named for a lacking split, and for nothing else.
    """
    files = [file for file in candidates if re.search(likely_names, file.name.lower())]
    if not files:
        return candidates
    covered_splits = {plan.settings.split_in_name(file.name) for file in files}
    if None in covered_splits:
        return files
    allowed_words = set(SPLIT_WORDS)
    for file in files:
        allowed_words.update(_list_words(file))
    for file in candidates:
        split = plan.settings.split_in_name(file.name)
        if split and split not in covered_splits and allowed_words.issuperset(_list_words(file)):
            files.append(file)
    return files


def _list_words(file: Path) -> list[str]:
    return re.findall("[a-z]+", file.name.lower())


def _find_split(file: Path, plan: Plan, in_parts: bool) -> str | None:
    if in_parts:  # A part's own name may be a mere number, so any folder on its path counts.
        return plan.settings.split_in_name(plan.relative_name(file))
    return plan.settings.split_in_name(file.name) or plan.settings.split_of_folder(file.parent.name)


def _require_one_file_per_split(splits_by_file: dict[Path, str | None], folder: Path, plan: Plan) -> None:
    splits = set(splits_by_file.values())
    names = [plan.relative_name(file) for file in splits_by_file]
    require(
        None not in splits and len(splits) == len(names),
        f"{folder} holds several files that could be the {plan.kind}: {join_some(names)}. "
        f"Give {join_flags(f'--files={name}' for name in names[:5])}, or several with commas. If "
        "one adds columns to another's rows, give it as --join=FILE:KEY.",
    )
