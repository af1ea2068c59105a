"""Finds and checks the file behind each annotated image."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from purestep.data.formats.entries import Entry, stem
from purestep.data.images import locations
from purestep.data.images.checking import CHECK, check_images
from purestep.data.images.finding import IMAGE_SUFFIXES, Finder, trailing_number
from purestep.data.images.loading import ImageFiles
from purestep.data.images.namesakes import judge_namesakes
from purestep.data.images.regions import REGION_SUFFIXES, Precomputed, tsv_files, tsv_rows
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ANY_FOLDER, fill_pattern
from purestep.utils import archives
from purestep.utils.errors import require, some
from purestep.utils.strings import Strings


@dataclass(frozen=True)
class Located:
    """The images that were found, by their sorted `names`: their `paths`, and a `CHECK` for each."""

    root: Path
    names: list[str]
    paths: Strings
    checks: np.ndarray
    missing: list[str]
    unreadable: dict[str, str]  # the cause, by the image's name

    def has(self, name: str) -> bool:
        """Returns whether the image was found, and can be read."""
        index = bisect_left(self.names, name)
        return self.names[index : index + 1] == [name] and name not in self.unreadable

    def has_images_of(self, entry: Entry) -> bool:
        return all(self.has(image.file) for image in entry.image_entries())

    def picture_of(self, name: str) -> bytes:
        """Returns the digest of an image's pixels."""
        return self.checks["picture"][bisect_left(self.names, name)]

    def files(self, names: Iterable[str], bits: int | None = None) -> ImageFiles:
        """Returns the images with these names."""
        indices = np.fromiter((bisect_left(self.names, name) for name in names), np.int64)
        images = ImageFiles(self.paths, self.checks, bits)
        return images if np.array_equal(indices, np.arange(len(images))) else images.select(indices)


def locate(
    entries: Sequence[Entry],
    root: Path,
    features: Precomputed | None,
    cache_dir: Path,
    plan: Plan | None = None,
) -> Located:
    """With `features`, their files or rows stand in for the images. The `plan` gets any doubt."""
    require(archives.is_dir(root), f"The folder {root} doesn't exist.")
    root, entries = features.root(root) if features else root, sorted(entries, key=lambda entry: entry.file)
    for first, second in pairwise(entries):
        require(
            features or first.file != second.file or first.location == second.location,
            f"Two images in {root} are named {first.file}. Give each its own name.",
        )
    if features and not archives.leads_into_zip(root) and (tables := tsv_files(root)):
        return _locate_rows(entries, root, tables, cache_dir)
    require(archives.is_dir(root), f"{root} is neither a folder nor a bottom-up TSV file.")

    if features:
        found = _feature_files(entries, Finder(root, REGION_SUFFIXES))
    else:
        found = _image_files([entry for entry in entries if not entry.location], root, plan or Plan())
    _require_own_files(found)
    names, paths, missing = list[str](), Strings(), []
    for entry in entries:
        path = found.get(entry.file) if features else entry.location or found.get(entry.file)
        if not path:
            missing.append(entry.file)
        elif names[-1:] != [entry.file]:
            names.append(entry.file)
            paths.append(path if features else locations.direct(path))
    del found
    table, unreadable = check_images(paths, cache_dir)
    return Located(root, names, paths, table, missing, {names[i]: unreadable[i] for i in sorted(unreadable)})


def _require_own_files(found: dict[str, str]) -> None:
    for first, second in pairwise(sorted(found, key=found.__getitem__)):
        require(
            found[first] != found[second],
            f"{first} and {second} both lead to {found[first]}. Is one missing?",
        )


def _locate_rows(entries: Sequence[Entry], root: Path, tables: list[Path], cache_dir: Path) -> Located:
    rows = {name: row for file in tables for name, row in tsv_rows(file, cache_dir).items()}
    found = {entry.file: rows[key] for entry in entries for key in reversed(_row_keys(entry)) if key in rows}
    checks = np.array([(0, digest, digest, 0) for _, digest in found.values()], CHECK)
    missing = [entry.file for entry in entries if entry.file not in found]
    return Located(root, list(found), Strings(row for row, _ in found.values()), checks, missing, {})


def _feature_files(entries: Sequence[Entry], finder: Finder) -> dict[str, str]:
    """Features are often named by the image's id."""
    files = ((e.file, finder.find(e.regions or e.file) or finder.find(str(e.id))) for e in entries)
    return {name: file for name, file in files if file}


def _image_files(entries: Sequence[Entry], root: Path, plan: Plan) -> dict[str, str]:
    finder, names = Finder(root, IMAGE_SUFFIXES), (entry.file for entry in entries)
    pattern = "{image}" if plan.image_path else plan.stated.image_path  # The rows may have been given theirs.
    if pattern not in (None, ANY_FOLDER):
        files = ((name, finder.find_exactly(fill_pattern(str(pattern), {"image": name}))) for name in names)
        return {name: file for name, file in files if file}

    found = {name: file for name in names if (file := finder.find(name))}
    wrong, converted, strays, usual_folder = judge_namesakes(found, finder)

    def describe(names: list[str]) -> str:
        return some([f"{found[name]} for {name}" for name in names], 2)

    if converted:
        plan.warnings.append(
            f"{len(converted)} image(s) have another format than their names say, and count as converted: "
            f"{describe(converted)}."
        )
    if strays and pattern is None:
        usual = Path(os.path.relpath(usual_folder, archives.resolved(root)), "{image}").as_posix()
        plan.doubt(
            f"{len(strays)} image(s) aren't in {usual_folder} with the others, and a file of that name "
            f"elsewhere could be another picture: {describe(strays)}. Are they missing, or those files?",
            [f"--image_path={usual}", f"--image_path={ANY_FOLDER}"],
        )
    for name in wrong:
        del found[name]
    return found


def _row_keys(entry: Entry) -> list[str | None]:
    base = stem(entry.file.rpartition("/")[2])
    return [str(entry.id), entry.file, base, trailing_number(base)]
