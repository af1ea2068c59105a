"""Finds image files: all that a folder holds, or the one that a name in an annotation means."""

# Paths are strings here, since a `Path` for each image would double the time.
# ruff: noqa: PTH114, PTH118

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from purestep.utils import archives
from purestep.utils.errors import UserError, join_some, require

# Pillow can't read .heic. It is here so that such a file is listed as unreadable, and not passed over.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic",
)  # fmt: skip
SEARCH_DEPTH = 3
_ANY_SUFFIX = ("",)
_UPLOAD = re.compile(r"/data/upload/\d+/[0-9a-f]{8}-(.+)")  # Label Studio puts this before a file's name.


def files_below(folder: Path, suffixes: tuple[str, ...], depth: int | None = None) -> Iterator[str]:
    """Yields the paths of the files in a folder and its subfolders, in a fixed order, without hidden ones.

    Args:
        folder: where to start. It may lead into a zip file.
        suffixes: in lower case. Only files that end with one of them count.
        depth: how many levels of subfolders to enter. With None all are entered, but no link to a folder is.
    """
    return _walk(str(folder), suffixes, depth, lambda inner: depth is not None or not os.path.islink(inner))


def _walk(
    folder: str, suffixes: tuple[str, ...], depth: int | None, should_enter: Callable[[str], bool]
) -> Iterator[str]:
    try:
        folders, files = archives.list_folder(folder)
    except UserError:
        if archives.leads_into_zip(folder):
            raise
        return  # such as lost+found, which only root may list
    for file in files:
        if file.lower().endswith(suffixes) and not file.startswith("."):
            yield f"{folder}{os.sep}{file}"
    if depth == 0:
        return
    for name in folders:
        inner = os.path.join(folder, name)
        if not name.startswith(".") and should_enter(inner):
            yield from _walk(inner, suffixes, None if depth is None else depth - 1, should_enter)


def _walk_with_links(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Enters each folder once. Links come last, so that a folder is known by its own name if it can be."""
    visited: set[str] = set()
    links = deque([str(folder)])

    def visit_if_new(path: str) -> bool:
        real_path = os.path.realpath(path)
        is_new = real_path not in visited
        visited.add(real_path)
        return is_new

    def should_enter(path: str) -> bool:
        if Path(path).is_symlink():
            links.append(path)
            return False
        return visit_if_new(path)

    while links:
        link = links.popleft()
        if visit_if_new(link):
            yield from _walk(link, suffixes, None, should_enter)


def list_input_files(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[str]:
    """Returns the files that a command's arguments stand for.

    Args:
        paths: files, which count whatever their names are, and folders or zip files to search. Links to
            folders are followed.
        suffixes: those of the files that count in a folder.

    Raises:
        UserError: if a path doesn't exist, or holds no such file.
    """
    files: list[str] = []
    for path in paths:
        require(archives.exists(path), f"{path} doesn't exist.")
        inside = list(_walk_with_links(path, suffixes)) if archives.is_dir(path) else [str(path)]
        require(inside, f"{path} holds no file that ends with {', '.join(suffixes)}.")
        files += inside
    return files


class FileFinder:
    """An index that finds a file from the name in an annotation, which may lack its folders or its suffix.

    The folder is only listed once a name isn't where it says.

    Args:
        root: the folder or zip file below which the files lie.
        suffixes: those of the files that are looked for.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Path(folder, "val2014").mkdir()
        ...     Path(folder, "val2014/COCO_val2014_000000000139.jpg").touch()
        ...     Path(FileFinder(Path(folder), IMAGE_SUFFIXES).find("139")).name
        'COCO_val2014_000000000139.jpg'
    """

    def __init__(self, root: Path, suffixes: tuple[str, ...]) -> None:
        self._root = archives.resolve(root)
        self._suffixes = suffixes
        self._stored_names: dict[str, dict[str, str]] = {}  # by folder, and by the name with composed accents
        self._archive_finders: dict[str, FileFinder | None] = {}

    @cached_property
    def _files(self) -> list[str]:
        files = list(files_below(self._root, _ANY_SUFFIX, SEARCH_DEPTH))
        if any(file.lower().endswith(self._suffixes) for file in files):
            return files
        zip_files = [Path(file) for file in files if file.lower().endswith(".zip")]
        for zip_file in zip_files:  # They were never unpacked.
            files += files_below(zip_file, _ANY_SUFFIX, SEARCH_DEPTH)
        return files

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for path in self._files:
            if path.lower().endswith(self._suffixes):
                by_stem[_stem_of(path)].append(path)
        return by_stem

    @cached_property
    def _by_number(self) -> dict[str | None, list[str]]:
        by_number: dict[str | None, list[str]] = defaultdict(list)
        for stem, paths in self._by_stem.items():
            by_number[trailing_number(stem)] += paths
        return by_number

    @cached_property
    def _other_files(self) -> dict[str, list[str]]:
        """The files with another suffix or none, by name. One that is named in full is tried as an image."""
        by_name = defaultdict(list)
        for path in self._files:
            if not path.lower().endswith(self._suffixes):
                by_name[_compose_accents(path.rpartition(os.sep)[2])].append(path)
        return by_name

    @cached_property
    def _folder_endings(self) -> set[str]:
        folders = {path.rpartition(os.sep)[0] for paths in self._by_stem.values() for path in paths}
        return {ending for folder in folders for ending in _endings_of(_normalize(folder))}

    def is_exact(self, name: str, path: str) -> bool:
        """Returns whether `path` is where `name` says, so that no search was needed."""
        return _normalize(path) == _normalize(os.path.join(self._root, name))

    def namesakes(self, path: str) -> list[str]:
        """Returns the files that differ from `path` only in their folder or suffix, and `path` itself."""
        return self._by_stem.get(_stem_of(path), [])

    def find(self, name: str) -> str | None:
        """Returns the path of the file that `name` means, or None if there is none.

        Raises:
            UserError: if the name could mean several files.
        """
        stated_path = os.path.join(self._root, name)
        has_suffix = name.lower().endswith(self._suffixes)
        if has_suffix and archives.is_file(stated_path):
            return stated_path

        upload = _UPLOAD.fullmatch(name)
        if upload and not self._search(name):
            return self.find(upload[1])

        archive, mark, member = name.partition(".zip@/")  # VL-BERT's way to name a member
        if mark:
            archive_finder = self._finder_for(archive)
            if archive_finder:
                return archive_finder.find(member)

        if has_suffix and not name.isascii():
            stored_path = self._stored_path(name)
            if archives.is_file(stored_path):
                return stored_path

        path = self._search(name)
        if path or self._suffixes != IMAGE_SUFFIXES:
            return path
        if archives.is_file(stated_path):
            return stated_path
        return self._choose(name, self._other_files.get(_compose_accents(name.rpartition("/")[2]), []))

    def find_exactly(self, name: str) -> str | None:
        """Returns the file at the path `name`, whose suffix may be left out. No other folder is searched."""
        path = self._stored_path(name)
        if archives.is_file(path):
            return path
        for suffix in self._suffixes:
            for candidate in (path + suffix, path + suffix.upper()):
                if archives.is_file(candidate):
                    return candidate
        return None

    def _finder_for(self, archive: str) -> "FileFinder | None":
        """Returns a finder for the folder `archive` or, if that isn't there, for its zip file."""
        if archive not in self._archive_finders:
            base = archive.rpartition("/")[2]  # `root` may be the folder that holds it.
            places = [self._root / name for name in (archive, f"{archive}.zip", base, f"{base}.zip")]
            place = next(filter(archives.is_dir, places), None)
            self._archive_finders[archive] = FileFinder(place, self._suffixes) if place else None
        return self._archive_finders[archive]

    def _stored_path(self, name: str) -> str:
        """Returns the path of `name`, with its accents as they are stored on disk."""
        path = str(self._root)
        if name.isascii() or name.startswith("/"):
            return os.path.join(path, name)
        for part in name.split("/"):
            if path not in self._stored_names:
                children = archives.list_children(Path(path)) if archives.is_dir(path) else []
                self._stored_names[path] = {_compose_accents(child.name): child.name for child in children}
            path = os.path.join(path, self._stored_names[path].get(_compose_accents(part), part))
        return path

    def _search(self, name: str) -> str | None:
        """Looks for a file with the stem of `name`, or one whose stem ends with that number."""
        base = name.rpartition("/")[2]
        stem = base.rpartition(".")[0] if base.lower().endswith(IMAGE_SUFFIXES + self._suffixes) else base
        candidates = self._by_stem.get(_compose_accents(stem), [])
        if not candidates and base.isdecimal():
            candidates = self._by_number.get(trailing_number(base), [])
        return self._choose(name, candidates)

    def _choose(self, name: str, candidates: list[str]) -> str | None:
        """Returns the candidate that agrees best with the folders and the suffix of `name`."""
        folder, _, base = name.rpartition("/")
        candidates = list(filter(archives.is_file, candidates))  # A link may lead nowhere.
        if folder and candidates:
            inside = self._keep_paths_in(folder, candidates)
            # Features may lie in folders of their own, whatever those of the images are called.
            if inside or self._suffixes == IMAGE_SUFFIXES:
                candidates = inside
        for ending in (f"/{_normalize(name)}", f"/{_normalize(base)}"):
            matching = [path for path in candidates if _normalize(path).endswith(ending)]
            if matching:
                candidates = matching
        if len(candidates) > 1:
            raise UserError(
                f"{name!r} could be any of {join_some(candidates)}. Give its folder in the annotations, or a "
                "pattern of its path with columns in braces, such as --image_path='{split}/{image}'."
            )
        return candidates[0] if candidates else None

    def _keep_paths_in(self, folder: str, paths: list[str]) -> list[str]:
        """Drops the paths outside a name's `folder`, if that is there: they are other pictures."""
        stored_folder = self._stored_path(folder)
        if archives.is_dir(stored_folder):
            return [path for path in paths if path.startswith(os.path.normpath(stored_folder) + os.sep)]
        for ending in _endings_of(_normalize(folder)):
            if ending in self._folder_endings:
                return [path for path in paths if f"{ending}/" in _normalize(path)]
        return paths


def _normalize(path: str) -> str:
    """Returns the form in which paths are compared: with forward slashes and composed accents."""
    return _compose_accents(path.replace(os.sep, "/"))


def _stem_of(path: str) -> str:
    return _compose_accents(path.rpartition(os.sep)[2].rpartition(".")[0])


def _endings_of(folder: str) -> list[str]:
    """Returns /a/b and /b for the folder a/b."""
    parts = folder.strip("/").split("/")
    return ["/" + "/".join(parts[start:]) for start in range(len(parts))]


def _compose_accents(name: str) -> str:
    """Undoes how macOS stores an accent in a file's name, which is as a character of its own."""
    return unicodedata.normalize("NFC", name)


def trailing_number(stem: str) -> str | None:
    """Returns the id at the end of a file's `stem`, without leading zeros, or None if it has none.

    Example:
        >>> trailing_number("COCO_val2014_000000000139"), trailing_number("cat")
        ('139', None)
    """
    match = re.fullmatch(r"(?:(?:\w+_)0+|0*)(\d+)", stem)
    return match[1] if match else None
