"""Keeps the splits of a large data set in containers, so that a later start needn't read its rows again."""

import json
from collections.abc import Iterator
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from purestep.data.containers.detection import find_container
from purestep.data.images import locations
from purestep.data.images.file_search import files_below
from purestep.data.images.image_files import ImageFiles
from purestep.data.images.known_digests import StampedDigest, remember_digests_later
from purestep.data.packed_split import Split
from purestep.utils import archives
from purestep.utils.cache import hold
from purestep.utils.derived_files import DerivedFile
from purestep.utils.files import file_stamp
from purestep.utils.packed_strings import PackedStrings

FEWEST_IMAGES = 10_000  # Fewer are read in a second or two.
_MOST_FILES = 50_000  # With more, most are loose images, and each has to be looked at anyway.
_CONTAINER_SUFFIXES = (".zip", ".parquet", ".arrow", ".tar")


class SplitCache:
    """The cache's entry for one way of reading a path. It counts while no file at or below that changes.

    Make it before the data is read, so that a file which is written meanwhile doesn't pass for unchanged.

    Args:
        path: the data's file or folder.
        settings: a value whose `repr` covers all else that decides the splits.
        cache_dir: the cache's folder.
    """

    def __init__(self, path: Path, settings: object, cache_dir: Path) -> None:
        self._path = path
        self._cache_dir = cache_dir
        self._stamps = _stamp_files(path, cache_dir)
        self._file = None  # Only data in containers has one.
        if self._stamps:
            code_stamps = sorted(file_stamp(file) for file in files_below(Path(__file__).parent, (".py",)))
            key = (str(path), str(path.absolute()), settings, code_stamps, _library_versions())
            self._file = DerivedFile.for_key(key, cache_dir, "indexes", ".npz")

    def read(self) -> dict[str, Split] | None:
        """Returns the splits as they were written, or None if the data has to be read again."""
        return self._file.read(self._load_if_current) if self._file else None

    def write(self, splits: dict[str, Split]) -> None:
        """Keeps `splits` if they are large, and all of their images lie in the path's containers."""
        image_lists = [split.images for split in splits.values() if isinstance(split.images, ImageFiles)]
        if self._file is None or sum(map(len, image_lists)) < FEWEST_IMAGES:
            return
        containers = {locations.container_of(path) for images in image_lists for path in images.paths}
        if not self._are_all_stamped(containers):
            return
        arrays: dict[str, Any] = {}
        description = {
            "stamps": self._stamps,
            "containers": {container: file_stamp(container) for container in containers},
            "splits": {name: _pack(name, split, arrays, self._cache_dir) for name, split in splits.items()},
        }
        arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
        if _stamp_files(self._path, self._cache_dir) == self._stamps:
            self._file.save(lambda file: np.savez(file, **arrays))

    def _load_if_current(self, file: BinaryIO) -> dict[str, Split] | None:
        with np.load(file) as arrays:
            description = json.loads(arrays["description"].tobytes())
            container_stamps = description["containers"]
            for container in container_stamps:
                hold(Path(container).parent)  # It may be a copy in the cache.
            if description["stamps"] != self._stamps:
                return None
            if any(file_stamp(container) != stamp for container, stamp in container_stamps.items()):
                return None
            splits = {name: _unpack(name, fields, arrays) for name, fields in description["splits"].items()}
        for split in splits.values():
            remember_digests_later(_stamp_digests(split, container_stamps, self._cache_dir))
        return splits

    def _are_all_stamped(self, containers: set[str]) -> bool:
        """Returns whether each container is one of the path's files, or a copy of one in the cache."""
        if "" in containers:  # An image is a file of its own.
            return False
        stamped = {archives.resolve(Path(file)) for file in self._stamps}
        cache_dir = self._cache_dir.absolute()
        return all(
            archives.resolve(container) in stamped or container.is_relative_to(cache_dir)
            for container in map(Path, containers)
        )


def _stamp_files(path: Path, cache_dir: Path) -> dict[str, str]:
    """Returns the stamp of each file that reading the path may look at, or nothing if it is no container."""
    try:
        return {file: file_stamp(file) for file in _list_files(path.absolute(), cache_dir)}
    except OSError:
        return {}


def _list_files(path: Path, cache_dir: Path) -> list[str]:
    if archives.leads_into_zip(path):
        return [str(next(file for file in (path, *path.parents) if file.is_file()))]
    if path.is_dir():
        files = list(islice(files_below(path, ("",), depth=8), _MOST_FILES))
        has_container = any(file.lower().endswith(_CONTAINER_SUFFIXES) for file in files)
        return files if has_container and len(files) < _MOST_FILES else []
    return [str(path)] if find_container(path, cache_dir) else []


def _library_versions() -> list[str]:
    """Returns the versions of those libraries that read the data and are installed."""
    versions: list[str] = []
    for name in ("pillow", "datasets"):
        versions += [distribution.version for distribution in metadata.distributions(name=name)]
    return versions


def _pack(name: str, split: Split, arrays: dict[str, Any], cache_dir: Path) -> dict[str, Any]:
    """Adds the split's buffers to `arrays`, and returns its other attributes, which JSON can hold."""
    assert isinstance(split.images, ImageFiles)
    attributes = vars(split) | {
        "images": split.images.bits,
        "image_paths": split.images.paths,
        "image_checks": split.images.checks(cache_dir),
    }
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
    """Undoes `_pack`."""
    attributes = dict(fields)
    for key in arrays.files:
        split_name, _, attribute = key.partition(".")
        if split_name != name or "." in attribute:
            continue
        if f"{key}.starts" in arrays.files:
            attributes[attribute] = PackedStrings.from_arrays(arrays[key], arrays[f"{key}.starts"])
        else:
            attributes[attribute] = arrays[key]
    images = ImageFiles(attributes.pop("image_paths"), attributes.pop("image_checks"), attributes["images"])
    split = object.__new__(Split)
    vars(split).update(attributes, images=images)
    return split


def _stamp_digests(
    split: Split, container_stamps: dict[str, str], cache_dir: Path
) -> Iterator[StampedDigest]:
    assert isinstance(split.images, ImageFiles)
    for path, digest in zip(split.images.paths, split.images.digests(cache_dir), strict=True):
        yield path, container_stamps[locations.container_of(path)], digest
