"""Tells a namesake, such as a mask or a thumbnail, from the image that an annotation means.

One name can't tell them apart, but the others can: they show where and in which format the images are.
"""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from purestep.data.images.finding import IMAGE_SUFFIXES, Finder

_FORMATS = {suffix[1:]: suffix[1:] for suffix in IMAGE_SUFFIXES} | {
    "jpeg": "jpg",
    "jfif": "jpg",
    "tiff": "tif",
}
_NEARLY_ALL = 0.9


class Namesakes(NamedTuple):
    """What a search by name has found in place of the file that the name says."""

    wrong: set[str]  # the names whose file is another picture
    converted: list[str]  # those whose file has another format, as all of theirs do
    strays: list[str]  # the few whose file lies outside the folder of all the others
    usual_folder: str


def judge_namesakes(found: Mapping[str, str], finder: Finder) -> Namesakes:
    """`found` has the file that `finder` gave for each name."""
    searched = [name for name, file in found.items() if not finder.is_exact(name, file)]
    if not searched:
        return Namesakes(set(), [], [], "")
    wrong = _in_other_formats(found) | _in_parallel_folders(found, searched, finder)
    kept = [name for name in found if name not in wrong]
    converted = [name for name in kept if _is_converted(name, found[name])]
    homes = Counter(_home(name, found[name]) for name in kept)
    usual, count = homes.most_common(1)[0] if homes else ("", 0)
    if count < _NEARLY_ALL * len(kept):
        return Namesakes(wrong, converted, [], usual)
    strays = [name for name in searched if name not in wrong and _home(name, found[name]) != usual]
    return Namesakes(wrong, converted, strays, usual)


def _in_other_formats(found: Mapping[str, str]) -> set[str]:
    """A format counts as converted only if no image is left in it."""
    present = {_format(name) for name, file in found.items() if not _is_converted(name, file)}
    return {name for name, file in found.items() if _is_converted(name, file) and _format(name) in present}


def _in_parallel_folders(found: Mapping[str, str], searched: list[str], finder: Finder) -> set[str]:
    """Such a folder mostly holds namesakes of images that were found in another one."""
    taken = set(found.values())
    passed_over = {
        other
        for file in taken
        for other in finder.namesakes(file)
        if other not in taken and _folder(other) != _folder(file)
    }
    doubles, own = Counter(map(_folder, passed_over)), Counter(map(_folder, taken))
    return {name for name in searched if doubles[_folder(found[name])] >= own[_folder(found[name])]}


def _is_converted(name: str, file: str) -> bool:
    return _format(name) not in (None, _format(file))


def _format(name: str) -> str | None:
    return _FORMATS.get(name.rpartition(".")[2].lower()) if "." in name else None


def _folder(file: str) -> str:
    return file.rpartition(os.sep)[0]


def _home(name: str, file: str) -> str:
    """The folder that the name counts from."""
    return file.rsplit(os.sep, name.count("/") + 1)[0]
