"""Finds and checks the file behind each annotated image."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from purestep.base import archives
from purestep.base.errors import UserError, require
from purestep.data.annotations.choosing import holds_annotations
from purestep.data.annotations.entries import Entry, stem
from purestep.data.images import locations
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, Finder, files_below, trailing_number
from purestep.data.images.loading import UNREADABLE, checksums
from purestep.data.images.namesakes import stand_ins
from purestep.data.images.regions import REGION_SUFFIXES, Precomputed, tsv_files, tsv_rows


class Located(NamedTuple):
    root: Path
    files: dict[str, tuple[str, str]]  # for each entry's name: its file and that file's digest
    missing: list[str]
    unreadable: list[str]  # a message for each

    def has_images_of(self, entry: Entry) -> bool:
        return all(image.file in self.files for image in entry.image_entries())


def data_folder(path: Path) -> Path:
    """The folder that the names in an annotation file count from."""
    folder = path if archives.is_dir(path) else path.parent
    real = archives.resolved(folder)
    # Flickr8k_text lies beside its images, but a folder such as alt_text may well hold its own.
    may_hold_images = real.name.lower().endswith("_text")
    if may_hold_images and any(files_below(real, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        return folder
    return real.parent if holds_annotations(real) else folder


def locate(entries: Sequence[Entry], root: Path, features: Precomputed | None, cache_dir: Path) -> Located:
    """With `features`, their files or rows stand in for the images."""
    require(archives.is_dir(root), f"The folder {root} doesn't exist.")
    root = features.root(root) if features else root
    if features and not archives.leads_into_zip(root) and (tables := tsv_files(root)):
        rows = {name: row for file in tables for name, row in tsv_rows(file, cache_dir).items()}
        files = {e.file: rows[key] for e in entries for key in reversed(_row_keys(e)) if key in rows}
        return Located(root, files, [entry.file for entry in entries if entry.file not in files], [])
    require(archives.is_dir(root), f"{root} is neither a folder nor a bottom-up TSV file.")

    if features:
        found = _feature_files(entries, Finder(root, REGION_SUFFIXES))
    else:
        found = _image_files(entries, Finder(root, IMAGE_SUFFIXES))
    owners: dict[str, str] = {}
    for name, file in found.items():
        owner = owners.setdefault(file, name)
        require(owner == name, f"{owner} and {name} both lead to {file}. Is one missing?")
    if not features:
        found = {name: locations.direct(file) for name, file in found.items()}
        for entry in entries:
            if entry.location and found.setdefault(entry.file, entry.location) != entry.location:
                raise UserError(f"Two images in {root} are named {entry.file}. Give each its own name.")
    checked = list(zip(found.items(), checksums(list(found.values()), cache_dir), strict=True))
    return Located(
        root,
        {name: (file, digest) for (name, file), digest in checked if not digest.startswith(UNREADABLE)},
        [entry.file for entry in entries if entry.file not in found],
        [digest.removeprefix(UNREADABLE) for _, digest in checked if digest.startswith(UNREADABLE)],
    )


def _feature_files(entries: Sequence[Entry], finder: Finder) -> dict[str, str]:
    """Features are often named by the image's id."""
    files = ((e.file, finder.find(e.regions or e.file) or finder.find(str(e.id))) for e in entries)
    return {name: file for name, file in files if file}


def _image_files(entries: Sequence[Entry], finder: Finder) -> dict[str, str]:
    found = {e.file: file for e in entries if not e.location and (file := finder.find(e.file))}
    for name in stand_ins(found, finder):
        del found[name]
    return found


def _row_keys(entry: Entry) -> list[str | None]:
    base = stem(entry.file.rpartition("/")[2])
    return [str(entry.id), entry.file, base, trailing_number(base)]
