"""Tells which container a file or folder holds, from the names of its files."""

import re
from functools import partial
from pathlib import Path

from purestep.data.containers.parquet_and_arrow import read_parquet_or_arrow
from purestep.data.containers.records import CONTAINER_SUFFIXES, TAR_SUFFIXES, Container, Part, Rows
from purestep.data.containers.tar_files import read_tar_file
from purestep.data.images.file_search import SEARCH_DEPTH, files_below
from purestep.utils import archives
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_json


def find_container(path: Path, cache_dir: Path) -> Container | None:
    """Returns the container at a path, or None if there is none.

    No part is opened here, so a stray archive beside other annotations does no harm.

    Args:
        path: one file of a container, or a folder that holds some.
        cache_dir: the cache's folder, which gets an index of each part that is read.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Path(folder, "00000.tar").touch()
        ...     container = find_container(Path(folder), Path(folder, "cache"))
        >>> container.format, [part.name for part in container.parts]
        ('webdataset', ['00000.tar'])
    """
    if archives.is_dir(path):
        folder = path
        files = [Path(file) for file in files_below(path, CONTAINER_SUFFIXES, SEARCH_DEPTH)]
    else:
        folder = path.parent
        files = [path]

    tars = _keep_suffixes(files, TAR_SUFFIXES)
    plain_tar_stems = {file.with_suffix("") for file in tars if file.suffix.lower() == ".tar"}
    # A compressed file may have been left beside its decompressed copy.
    tars = [file for file in tars if file.suffix.lower() == ".tar" or _stem_of(file) not in plain_tar_stems]

    parquet = _keep_suffixes(files, (".parquet",))
    if any(file.with_suffix("") in plain_tar_stems for file in parquet):
        parquet = []  # img2dataset lists the samples of each tar file in a Parquet file of the same name.

    arrow = _keep_suffixes(files, (".arrow",))
    if folder == path:
        arrow = _list_saved_files(folder, arrow)

    for format, part_files in (("parquet", parquet), ("datasets", arrow), ("webdataset", tars)):
        if part_files:
            return Container(format, [_make_part(format, file, folder, cache_dir) for file in part_files])
    return None


def _keep_suffixes(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.name.lower().endswith(suffixes)]


def _stem_of(compressed_tar: Path) -> Path:
    return compressed_tar.with_name(re.sub(r"(?i)(\.tar)?\.\w+$", "", compressed_tar.name))


def _list_saved_files(folder: Path, arrow_files: list[Path]) -> list[Path]:
    """Returns the files that saved data sets list as theirs. Others are left over from `map` or `filter`."""
    if archives.is_file(folder / "dataset_dict.json"):
        splits = [folder / str(split) for split in _read_list(folder / "dataset_dict.json", "splits")]
    else:
        parents = dict.fromkeys(file.parent for file in arrow_files)
        splits = [parent for parent in parents if archives.is_file(parent / "state.json")]
    files = []
    for split in splits:
        for entry in _read_list(split / "state.json", "_data_files"):
            files.append(split / str(entry.get("filename") if isinstance(entry, dict) else entry))
    return files


def _read_list(file: Path, key: str) -> list[object]:
    document = read_json(file)
    items = document.get(key) if isinstance(document, dict) else None
    if not isinstance(items, list):
        raise UserError(f"{file} has no list {key!r}. Write it again with save_to_disk.")
    return items


def _make_part(format: str, file: Path, folder: Path, cache_dir: Path) -> Part:
    name = file.relative_to(folder).as_posix()
    return Part(file, name, partial(_read_rows, format, file, name, cache_dir))


def _read_rows(format: str, path: Path, name: str, cache_dir: Path) -> Rows:
    require(archives.exists(path), f"{path} doesn't exist.")
    require(path.is_file(), f"{path} can't be read inside a zip file. Unpack the zip file.")
    if format == "webdataset":
        yield from read_tar_file(path, name, cache_dir)
    else:
        yield from read_parquet_or_arrow(path, name, cache_dir)
