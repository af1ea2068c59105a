"""Finds and checks the file behind each annotated image."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from purestep.data.formats.entries import Annotations, Entry, bare_image_name
from purestep.data.formats.image_paths import image_root
from purestep.data.images import locations
from purestep.data.images.bottom_up_tsv import find_tsv_files, index_tsv
from purestep.data.images.file_search import IMAGE_SUFFIXES, FileFinder, trailing_number
from purestep.data.images.image_checks import CHECK, check_images
from purestep.data.images.image_files import ImageFiles
from purestep.data.images.namesakes import judge_namesakes
from purestep.data.images.regions import REGION_SUFFIXES, Precomputed
from purestep.data.tables.plan import Plan
from purestep.data.tables.reading_settings import ANY_FOLDER, fill_pattern
from purestep.utils import archives
from purestep.utils.errors import join_some, require
from purestep.utils.packed_strings import PackedStrings


@dataclass(frozen=True)
class LocatedImages:
    """What was found of some images.

    Attributes:
        root: the folder or file in which they were looked for.
        names: the sorted names of those that were found.
        paths: the location of each of those.
        checks: a `CHECK` record for each of those, with its digests.
        missing: the names of those that weren't found.
        unreadable: by its name, why each image that was found but can't be used is unreadable.
    """

    root: Path
    names: list[str]
    paths: PackedStrings
    checks: np.ndarray
    missing: list[str]
    unreadable: dict[str, str]

    def has(self, name: str) -> bool:
        """Returns whether the image with this `name` was found, and can be read."""
        index = bisect_left(self.names, name)
        return self.names[index : index + 1] == [name] and name not in self.unreadable

    def has_images_of(self, entry: Entry) -> bool:
        """Returns whether all of an `entry`'s images were found, and can be read."""
        return all(self.has(image.file) for image in entry.image_entries())

    def picture_of(self, name: str) -> bytes:
        """Returns the digest of the pixels of the image with this `name`."""
        return self.checks["picture"][bisect_left(self.names, name)]

    def files(self, names: Iterable[str], bits: int | None = None) -> ImageFiles:
        """Returns the images with these `names`, of which the 16-bit ones use that many `bits`."""
        indices = np.fromiter((bisect_left(self.names, name) for name in names), np.int64)
        images = ImageFiles(self.paths, self.checks, bits)
        return images if np.array_equal(indices, np.arange(len(images))) else images.select(indices)


def record_image_folder(annotations: Annotations, features: Precomputed | None) -> None:
    """Records in the `annotations`' plan where their images or `features` lie, unless a container has all."""
    plan = annotations.plan
    if not all(image.location for entry in annotations.entries for image in entry.image_entries()):
        root = image_root(plan)
        plan.image_folder = str(features.root(root) if features else root)


def locate_images(
    entries: Sequence[Entry],
    root: Path,
    features: Precomputed | None,
    cache_dir: Path,
    plan: Plan | None = None,
) -> LocatedImages:
    """Finds each entry's file, and checks that it can be read.

    Args:
        entries: one for each image.
        root: the folder that their names count from.
        features: precomputed features, whose files or TSV rows then stand in for the images.
        cache_dir: where the checks are kept, so that a later start needn't open the files.
        plan: has the pattern of the images' paths, and gets any doubt about a file.

    Raises:
        UserError: if two images have one name, or two names lead to one file.
    """
    require(archives.is_dir(root), f"The folder {root} doesn't exist.")
    entries = sorted(entries, key=lambda entry: entry.file)
    if features:
        root = features.root(root)
        if not archives.leads_into_zip(root) and (tables := find_tsv_files(root)):
            return _locate_rows(entries, root, tables, cache_dir)
        require(archives.is_dir(root), f"{root} is neither a folder nor a bottom-up TSV file.")
        files_by_name = _find_feature_files(entries, FileFinder(root, REGION_SUFFIXES))
    else:
        for first, second in pairwise(entries):
            require(
                first.file != second.file or first.location == second.location,
                f"Two images in {root} are named {first.file}. Give each its own name.",
            )
        loose_entries = [entry for entry in entries if not entry.location]
        files_by_name = _find_image_files(loose_entries, root, plan or Plan())
    _require_distinct_files(files_by_name)

    names: list[str] = []
    paths = PackedStrings()
    missing = []
    for entry in entries:
        path = entry.location if entry.location and not features else files_by_name.get(entry.file)
        if not path:
            missing.append(entry.file)
        elif names[-1:] != [entry.file]:
            names.append(entry.file)
            paths.append(path if features else locations.resolve_zip_path(path))
    del files_by_name  # The checks need the memory.
    checks, causes = check_images(paths, cache_dir)
    unreadable = {names[index]: causes[index] for index in sorted(causes)}
    return LocatedImages(root, names, paths, checks, missing, unreadable)


def _require_distinct_files(files_by_name: dict[str, str]) -> None:
    for first, second in pairwise(sorted(files_by_name, key=files_by_name.__getitem__)):
        require(
            files_by_name[first] != files_by_name[second],
            f"{first} and {second} both lead to {files_by_name[first]}. Is one missing?",
        )


def _locate_rows(entries: Sequence[Entry], root: Path, tables: list[Path], cache_dir: Path) -> LocatedImages:
    """Finds each entry's row in bottom-up TSV files."""
    rows_by_key = {}
    for file in tables:
        rows_by_key.update(index_tsv(file, cache_dir))
    rows_by_name = {}
    for entry in entries:
        bare_name = bare_image_name(entry.file)
        for key in (str(entry.id), entry.file, bare_name, trailing_number(bare_name)):
            if key in rows_by_key:
                rows_by_name[entry.file] = rows_by_key[key]
                break
    paths = PackedStrings(location for location, _ in rows_by_name.values())
    checks = np.array([(0, digest, digest, 0) for _, digest in rows_by_name.values()], CHECK)
    missing = [entry.file for entry in entries if entry.file not in rows_by_name]
    return LocatedImages(root, list(rows_by_name), paths, checks, missing, {})


def _find_feature_files(entries: Sequence[Entry], finder: FileFinder) -> dict[str, str]:
    files_by_name = {}
    for entry in entries:
        file = finder.find(entry.regions or entry.file)
        if not file:  # Features are often named by the image's id.
            file = finder.find(str(entry.id))
        if file:
            files_by_name[entry.file] = file
    return files_by_name


def _find_image_files(entries: Sequence[Entry], root: Path, plan: Plan) -> dict[str, str]:
    finder = FileFinder(root, IMAGE_SUFFIXES)
    # If the plan has a pattern, the rows have been given their whole paths already.
    pattern = "{image}" if plan.image_path else plan.settings.image_path
    is_exact = pattern not in (None, ANY_FOLDER)
    files_by_name = {}
    for entry in entries:
        if is_exact:
            file = finder.find_exactly(fill_pattern(str(pattern), {"image": entry.file}))
        else:
            file = finder.find(entry.file)
        if file:
            files_by_name[entry.file] = file
    if is_exact:
        return files_by_name

    def describe(names: list[str]) -> str:
        return join_some([f"{files_by_name[name]} for {name}" for name in names], 2)

    wrong, converted, strays, usual_folder = judge_namesakes(files_by_name, finder)
    if converted:
        plan.warnings.append(
            f"{len(converted)} image(s) have another format than their names say, and count as converted: "
            f"{describe(converted)}."
        )
    if strays and pattern is None:
        usual_pattern = Path(os.path.relpath(usual_folder, archives.resolve(root)), "{image}").as_posix()
        plan.add_doubt(
            f"{len(strays)} image(s) aren't in {usual_folder} with the others, and a file of that name "
            f"elsewhere could be another picture: {describe(strays)}. Are they missing, or those files?",
            [f"--image_path={usual_pattern}", f"--image_path={ANY_FOLDER}"],
        )
    for name in wrong:
        del files_by_name[name]
    return files_by_name
