"""Finds image files: all that a folder holds, or the one that a name in an annotation means."""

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
_UPLOAD = re.compile(r"/data/upload/\d+/[0-9a-f]{8}-(.+)")  # Label Studio puts this before a file's name.


def files_below(folder: Path, suffixes: tuple[str, ...], depth: int | None = None) -> Iterator[str]:
    """Links to folders are followed only with a `depth`. `folder` may lead into a zip file."""
    return _walk(str(folder), suffixes, depth, lambda inner: depth is not None or not os.path.islink(inner))


def _walk(
    folder: str, suffixes: tuple[str, ...], depth: int | None, enters: Callable[[str], bool]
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
    for name in folders if depth != 0 else ():
        if not name.startswith(".") and enters(inner := os.path.join(folder, name)):
            yield from _walk(inner, suffixes, depth and depth - 1, enters)


def _files_and_linked(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Each folder is entered once. Links come last, so a folder is known by its own name if it can be."""
    seen: set[str] = set()
    links = deque([str(folder)])

    def is_new(path: str) -> bool:
        count = len(seen)
        seen.add(os.path.realpath(path))
        return len(seen) > count

    def enters(path: str) -> bool:
        if Path(path).is_symlink():
            links.append(path)
            return False
        return is_new(path)

    while links:
        if is_new(link := links.popleft()):
            yield from _walk(link, suffixes, None, enters)


def expand(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[str]:
    """The given files, and the matching ones in the given folders, zip files and linked folders."""
    found: list[str] = []
    for path in paths:
        require(archives.exists(path), f"{path} doesn't exist.")
        inside = list(_files_and_linked(path, suffixes)) if archives.is_dir(path) else [str(path)]
        require(inside, f"{path} holds no file that ends with {', '.join(suffixes)}.")
        found += inside
    return found


class Finder:
    """Finds a file below `root` from the name in an annotation, which may lack folders or the suffix."""

    def __init__(self, root: Path, suffixes: tuple[str, ...]) -> None:
        self._root, self._suffixes = archives.resolve(root), suffixes
        self._spellings: dict[str, dict[str, str]] = {}
        self._inner: dict[str, Finder | None] = {}

    @cached_property
    def _files(self) -> list[str]:
        files = list(files_below(self._root, ("",), SEARCH_DEPTH))
        if any(file.lower().endswith(self._suffixes) for file in files):
            return files
        zips = [Path(file) for file in files if file.lower().endswith(".zip")]  # They were never unpacked.
        return files + [file for each in zips for file in files_below(each, ("",), SEARCH_DEPTH)]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self._files:
            if path.lower().endswith(self._suffixes):
                found[_stem(path)].append(path)
        return found

    @cached_property
    def _by_number(self) -> dict[str | None, list[str]]:
        found: dict[str | None, list[str]] = defaultdict(list)
        for stem, paths in self._by_stem.items():
            found[trailing_number(stem)] += paths
        return found

    @cached_property
    def _others(self) -> dict[str, list[str]]:
        """Files with any other suffix or none, by name. One that is named in full is tried as an image."""
        found = defaultdict(list)
        for path in self._files:
            if not path.lower().endswith(self._suffixes):
                found[_composed(path.rpartition(os.sep)[2])].append(path)
        return found

    @cached_property
    def _folder_endings(self) -> set[str]:
        folders = {path.rpartition(os.sep)[0] for paths in self._by_stem.values() for path in paths}
        return {ending for folder in folders for ending in _endings(_spelling(folder))}

    def is_exact(self, name: str, path: str) -> bool:
        """Whether `path` is where `name` says, so that no search was needed."""
        return _spelling(path) == _spelling(os.path.join(self._root, name))

    def namesakes(self, path: str) -> list[str]:
        """The files that differ from `path` only in their folder or suffix, and itself."""
        return self._by_stem.get(_stem(path), [])

    def find(self, name: str) -> str | None:
        direct = os.path.join(self._root, name)
        has_suffix = name.lower().endswith(self._suffixes)
        if has_suffix and archives.is_file(direct):
            return direct
        if (upload := _UPLOAD.fullmatch(name)) and not self._search(name):
            return self.find(upload[1])
        archive, mark, rest = name.partition(".zip@/")  # VL-BERT's way to name a member
        if mark and (inner := self._finder_in(archive)):
            return inner.find(rest)
        if has_suffix and not name.isascii() and archives.is_file(respelled := self._respelled(name)):
            return respelled
        if (found := self._search(name)) or self._suffixes != IMAGE_SUFFIXES:
            return found
        others = self._others.get(_composed(name.rpartition("/")[2]), [])
        return direct if archives.is_file(direct) else self._choose(name, others)

    def find_exactly(self, name: str) -> str | None:
        """Returns the file at that path, whose suffix may be left out. No other folder is searched."""
        path = self._respelled(name)
        if archives.is_file(path):
            return path
        spellings = (path + x for suffix in self._suffixes for x in (suffix, suffix.upper()))
        return next(filter(archives.is_file, spellings), None)

    def _finder_in(self, archive: str) -> "Finder | None":
        if archive not in self._inner:
            base = archive.rpartition("/")[2]  # `root` may be the folder that holds it.
            places = [self._root / f"{name}{suffix}" for name in (archive, base) for suffix in ("", ".zip")]
            place = next(filter(archives.is_dir, places), None)
            self._inner[archive] = Finder(place, self._suffixes) if place else None
        return self._inner[archive]

    def _respelled(self, name: str) -> str:
        """The path of `name`, with its accents as they are stored on disk."""
        path = str(self._root)
        if name.isascii() or name.startswith("/"):
            return os.path.join(path, name)
        for part in name.split("/"):
            if path not in self._spellings:
                inside = archives.list_children(Path(path)) if archives.is_dir(path) else []
                self._spellings[path] = {_composed(child.name): child.name for child in inside}
            path = os.path.join(path, self._spellings[path].get(_composed(part), part))
        return path

    def _search(self, name: str) -> str | None:
        base = name.rpartition("/")[2]
        stem = base.rpartition(".")[0] if base.lower().endswith(IMAGE_SUFFIXES + self._suffixes) else base
        candidates = self._by_stem.get(_composed(stem), [])
        if not candidates and base.isdecimal():
            candidates = self._by_number.get(trailing_number(base), [])
        return self._choose(name, candidates)

    def _choose(self, name: str, candidates: list[str]) -> str | None:
        folder, _, base = name.rpartition("/")
        candidates = list(filter(archives.is_file, candidates))  # A link may lead nowhere.
        if folder and candidates:
            inside = self._within(folder, candidates)
            # Features may lie in folders of their own, whatever those of the images are called.
            candidates = inside if inside or self._suffixes == IMAGE_SUFFIXES else candidates
        for ending in (name, base):
            spelled = f"/{_spelling(ending)}"
            candidates = [path for path in candidates if _spelling(path).endswith(spelled)] or candidates
        if len(candidates) > 1:
            raise UserError(
                f"{name!r} could be any of {join_some(candidates)}. Give its folder in the annotations, or a "
                "pattern of its path with columns in braces, such as --image_path='{split}/{image}'."
            )
        return candidates[0] if candidates else None

    def _within(self, folder: str, paths: list[str]) -> list[str]:
        """If a name's own folder is there, a namesake in another one is another picture."""
        if archives.is_dir(home := self._respelled(folder)):
            return [path for path in paths if path.startswith(os.path.normpath(home) + os.sep)]
        known = (ending for ending in _endings(_spelling(folder)) if ending in self._folder_endings)
        ending = next(known, "")
        return [path for path in paths if f"{ending}/" in _spelling(path)]


def _spelling(path: str) -> str:
    """Returns the form in which paths are compared: with forward slashes and composed accents."""
    return _composed(path.replace(os.sep, "/"))


def _stem(path: str) -> str:
    return _composed(path.rpartition(os.sep)[2].rpartition(".")[0])


def _endings(folder: str) -> list[str]:
    """For a/b, they are /a/b and /b."""
    parts = folder.strip("/").split("/")
    return ["/" + "/".join(parts[start:]) for start in range(len(parts))]


def _composed(name: str) -> str:
    """macOS stores an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def trailing_number(stem: str) -> str | None:
    """The id in names such as 000000000139 and COCO_val2014_000000000139."""
    match = re.fullmatch(r"(?:(?:\w+_)0+|0*)(\d+)", stem)
    return match[1] if match else None
