"""Tells which container a file or folder holds, from the names of its files."""

import re
from functools import partial
from pathlib import Path

from purestep.data.containers.hub_formats import indexed_rows
from purestep.data.containers.records import SUFFIXES, TARS, Container, Part, Rows
from purestep.data.containers.shards import shard_rows
from purestep.data.images.finding import SEARCH_DEPTH, files_below
from purestep.utils import archives
from purestep.utils.errors import require
from purestep.utils.files import read_json


def find_container(path: Path, cache_dir: Path) -> Container | None:
    """No part is opened here, so a stray archive beside other annotations does no harm."""
    if archives.is_dir(path):
        folder, files = path, [Path(file) for file in files_below(path, SUFFIXES, SEARCH_DEPTH)]
    else:
        folder, files = path.parent, [path]
    parquet, arrow, tars = (
        [file for file in files if file.name.lower().endswith(suffixes)]
        for suffixes in (".parquet", ".arrow", TARS)
    )
    plain = {file.with_suffix("") for file in tars if file.suffix.lower() == ".tar"}
    tars = [file for file in tars if file.suffix.lower() == ".tar" or _bare(file) not in plain]
    if {file.with_suffix("") for file in parquet} & plain:  # img2dataset lists each shard in such a file.
        parquet = []
    saved = _saved_files(path, arrow) if folder == path else arrow
    for format, found in (("parquet", parquet), ("datasets", saved), ("webdataset", tars)):
        if found:
            names = [file.relative_to(folder).as_posix() for file in found]
            parts = zip(found, names, strict=True)
            return Container(format, [Part(*p, partial(_rows, format, *p, cache_dir)) for p in parts])
    return None


def _bare(compressed: Path) -> Path:
    return compressed.with_name(re.sub(r"(?i)(\.tar)?\.\w+$", "", compressed.name))


def _saved_files(folder: Path, arrow: list[Path]) -> list[Path]:
    """A saved data set lists its files. Any others beside them are left over from `map` or `filter`."""
    folders = dict.fromkeys(file.parent for file in arrow)
    if archives.is_file(listing := folder / "dataset_dict.json"):
        splits = _listed(listing, "splits")
        return [file for split in splits for file in _data_files(folder / str(split))]
    return [file for own in folders if archives.is_file(own / "state.json") for file in _data_files(own)]


def _data_files(folder: Path) -> list[Path]:
    files = _listed(folder / "state.json", "_data_files")
    return [folder / str(file.get("filename") if isinstance(file, dict) else file) for file in files]


def _listed(file: Path, key: str) -> list[object]:
    document = read_json(file)
    items = document.get(key) if isinstance(document, dict) else None
    require(isinstance(items, list), f"{file} has no list {key!r}. Write it again with save_to_disk.")
    return items  # type: ignore[return-value]


def _rows(format: str, path: Path, name: str, cache_dir: Path) -> Rows:
    require(archives.exists(path), f"{path} doesn't exist.")
    require(path.is_file(), f"{path} can't be read inside a zip file. Unpack the zip file.")
    yield from (shard_rows if format == "webdataset" else indexed_rows)(path, name, cache_dir)
