"""Tells a namesake, such as a mask or a thumbnail, from the image that an annotation means.

One name can't tell them apart, but the others can: they show where and in which format the images are.
"""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from purestep.data.images.file_search import IMAGE_SUFFIXES, FileFinder

_OTHER_SPELLINGS = {"jpeg": "jpg", "jfif": "jpg", "tiff": "tif"}
_FORMATS = {suffix[1:]: suffix[1:] for suffix in IMAGE_SUFFIXES} | _OTHER_SPELLINGS
_NEARLY_ALL = 0.9


class Namesakes(NamedTuple):
    """The names for which a search has found another file than the one that they say.

    Attributes:
        wrong: the names whose file is another picture.
        converted: the names whose file has another format, as do the files of all names with their suffix.
        strays: the few names whose file lies outside the folder of all the others.
        usual_folder: that folder.
    """

    wrong: set[str]
    converted: list[str]
    strays: list[str]
    usual_folder: str


def judge_namesakes(files: Mapping[str, str], finder: FileFinder) -> Namesakes:
    """Sorts out the doubtful among `files`, which has the file that `finder` has given for each name."""
    searched = [name for name, file in files.items() if not finder.is_exact(name, file)]
    if not searched:
        return Namesakes(set(), [], [], "")
    wrong = _names_in_other_formats(files) | _names_in_parallel_folders(files, searched, finder)
    kept = [name for name in files if name not in wrong]
    converted = [name for name in kept if _is_converted(name, files[name])]
    base_folders = Counter(_base_folder(name, files[name]) for name in kept)
    usual, count = base_folders.most_common(1)[0] if base_folders else ("", 0)
    if count < _NEARLY_ALL * len(kept):
        return Namesakes(wrong, converted, [], usual)
    strays = [name for name in searched if name not in wrong and _base_folder(name, files[name]) != usual]
    return Namesakes(wrong, converted, strays, usual)


def _names_in_other_formats(files: Mapping[str, str]) -> set[str]:
    """Returns the names whose file has another format, although other images are left in the name's."""
    present = {_format_of(name) for name, file in files.items() if not _is_converted(name, file)}
    return {name for name, file in files.items() if _is_converted(name, file) and _format_of(name) in present}


def _names_in_parallel_folders(files: Mapping[str, str], searched: list[str], finder: FileFinder) -> set[str]:
    """Returns the names whose file lies in a folder that mostly holds namesakes of images found elsewhere."""
    taken = set(files.values())
    passed_over = set()
    for file in taken:
        for namesake in finder.namesakes(file):
            if namesake not in taken and _folder_of(namesake) != _folder_of(file):
                passed_over.add(namesake)
    passed_over_counts = Counter(map(_folder_of, passed_over))
    taken_counts = Counter(map(_folder_of, taken))
    parallel = {folder for folder, count in taken_counts.items() if passed_over_counts[folder] >= count}
    return {name for name in searched if _folder_of(files[name]) in parallel}


def _is_converted(name: str, file: str) -> bool:
    return _format_of(name) not in (None, _format_of(file))


def _format_of(name: str) -> str | None:
    return _FORMATS.get(name.rpartition(".")[2].lower()) if "." in name else None


def _folder_of(file: str) -> str:
    return file.rpartition(os.sep)[0]


def _base_folder(name: str, file: str) -> str:
    """Returns the folder that `name` counts from, if it means `file`."""
    return file.rsplit(os.sep, name.count("/") + 1)[0]
