"""Keeps the splits of a large data set in containers, so that a later start needn't read its rows again."""

import json
import zipfile
from collections.abc import Iterator
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from purestep.data.containers.finding import find_container
from purestep.data.images import locations
from purestep.data.images.finding import files_below
from purestep.data.images.loading import ImageFiles
from purestep.data.images.stamps import Reading, remember_readings_later
from purestep.data.packed import Split
from purestep.utils import archives
from purestep.utils.cache import entry_path, hold
from purestep.utils.files import file_stamp
from purestep.utils.packed_strings import PackedStrings
from purestep.utils.writing import replace_atomically, warn_if_write_fails

FEWEST_IMAGES = 10_000  # Fewer are read in a second or two.
_MOST_FILES = 50_000  # With more, most are loose images, and each has to be looked at anyway.


class SplitCache:
    """The entry for one way of reading a path. It counts while no file at or below that path has changed.

    Make it before the data is read, so that a file which is written meanwhile doesn't pass for unchanged.
    """

    def __init__(self, path: Path, settings: object, cache_dir: Path) -> None:
        self._stamps, self._cache_dir = _stamp_files(path, cache_dir), cache_dir
        self._path = path
        if self._stamps:
            code = sorted(file_stamp(file) for file in files_below(Path(__file__).parent, (".py",)))
            key = (str(path), str(path.absolute()), settings, code, _versions())
            self._file = hold(entry_path(cache_dir, "indexes", key, ".npz"))

    def read(self) -> dict[str, Split] | None:
        """Returns the splits as they were written, or None if they have to be read again."""
        if not self._stamps:
            return None
        try:
            with self._file.open("rb") as file, np.load(file) as arrays:
                described = json.loads(arrays["description"].tobytes())
                holders = described["holders"]
                for holder in holders:
                    hold(Path(holder).parent)  # It may be a copy in the cache.
                if described["stamps"] != self._stamps or any(file_stamp(x) != holders[x] for x in holders):
                    return None
                splits = {name: _unpack(name, fields, arrays) for name, fields in described["splits"].items()}
        except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile):
            return None
        for split in splits.values():
            remember_readings_later(_readings(split, holders, self._cache_dir))
        return splits

    def write(self, splits: dict[str, Split]) -> None:
        """Keeps the splits if they are large, and all of their images lie in the path's containers."""
        files = [split.images for split in splits.values() if isinstance(split.images, ImageFiles)]
        if not self._stamps or sum(map(len, files)) < FEWEST_IMAGES:
            return
        holders = {locations.container_of(path) for images in files for path in images.paths}
        known = {str(archives.resolve(Path(file))) for file in self._stamps}
        copies = self._cache_dir.absolute()
        if not all(
            x and (str(archives.resolve(Path(x))) in known or Path(x).is_relative_to(copies)) for x in holders
        ):
            return
        arrays: dict[str, Any] = {}
        described = {
            "stamps": self._stamps,
            "holders": {holder: file_stamp(holder) for holder in holders},
            "splits": {name: _pack(name, split, arrays, self._cache_dir) for name, split in splits.items()},
        }
        if _stamp_files(self._path, self._cache_dir) != self._stamps:
            return
        with warn_if_write_fails(), replace_atomically(self._file) as partial, partial.open("wb") as file:
            np.savez(file, description=np.frombuffer(json.dumps(described).encode(), np.uint8), **arrays)


def _stamp_files(path: Path, cache_dir: Path) -> dict[str, str]:
    """Returns the stamp of each file that reading the path may look at, or nothing if it is no container."""
    path = path.absolute()
    try:
        if archives.leads_into_zip(path):
            files = [str(next(file for file in (path, *path.parents) if file.is_file()))]
        elif path.is_dir():
            files = list(islice(files_below(path, ("",), depth=8), _MOST_FILES))
            is_packed = any(file.lower().endswith((".zip", ".parquet", ".arrow", ".tar")) for file in files)
            files = files if is_packed and len(files) < _MOST_FILES else []
        else:
            files = [str(path)] if find_container(path, cache_dir) else []
        return {file: file_stamp(file) for file in files}
    except OSError:
        return {}


def _versions() -> list[str]:
    return [found.version for name in ("pillow", "datasets") for found in metadata.distributions(name=name)]


def _pack(name: str, split: Split, arrays: dict[str, Any], cache_dir: Path) -> dict[str, Any]:
    """Adds the split's buffers to `arrays`, and returns its other attributes."""
    assert isinstance(split.images, ImageFiles)
    attributes = vars(split) | {"images": split.images.bits}
    attributes |= {"image_paths": split.images.paths, "image_checks": split.images.checks(cache_dir)}
    fields = {}
    for attribute, value in attributes.items():
        if isinstance(value, PackedStrings):
            arrays[f"{name}.{attribute}"], arrays[f"{name}.{attribute}.starts"] = value.to_arrays()
        elif isinstance(value, np.ndarray):
            arrays[f"{name}.{attribute}"] = value
        else:
            fields[attribute] = value
    return fields


def _unpack(name: str, fields: dict[str, Any], arrays: Any) -> Split:
    attributes = dict(fields)
    for key in arrays.files:
        split_name, _, attribute = key.partition(".")
        if split_name == name and "." not in attribute:
            is_text = f"{key}.starts" in arrays.files
            attributes[attribute] = (
                PackedStrings.from_arrays(arrays[key], arrays[f"{key}.starts"]) if is_text else arrays[key]
            )
    paths, checks = attributes.pop("image_paths"), attributes.pop("image_checks")
    split = object.__new__(Split)
    vars(split).update(attributes, images=ImageFiles(paths, checks, bits=attributes["images"]))
    return split


def _readings(split: Split, stamps: dict[str, str], cache_dir: Path) -> Iterator[Reading]:
    assert isinstance(split.images, ImageFiles)
    for path, digest in zip(split.images.paths, split.images.digests(cache_dir), strict=True):
        yield path, stamps[locations.container_of(path)], digest
