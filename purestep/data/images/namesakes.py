"""Tells a namesake, such as a mask or a thumbnail, from the image that an annotation means.

One name can't tell them apart, but the others can: they show where and in which format the images are.
"""

import logging
import os
from collections import Counter
from collections.abc import Mapping

from purestep.base.errors import some
from purestep.data.images.finding import IMAGE_SUFFIXES, Finder

log = logging.getLogger("purestep")

_FORMATS = {suffix[1:]: suffix[1:] for suffix in IMAGE_SUFFIXES} | {
    "jpeg": "jpg",
    "jfif": "jpg",
    "tiff": "tif",
}
_NEARLY_ALL = 0.9


def stand_ins(found: Mapping[str, str], finder: Finder) -> set[str]:
    """The names whose file in `found` is another picture. It warns where a file may be one."""
    searched = [name for name, file in found.items() if not finder.is_exact(name, file)]
    if not searched:
        return set()
    wrong = _in_other_formats(found) | _in_parallel_folders(found, searched, finder)
    kept = {name: file for name, file in found.items() if name not in wrong}
    if converted := [name for name in kept if _is_converted(name, kept[name])]:
        _warn(converted, kept, "have another format than their names say, and count as converted")
    homes = {name: _home(name, file) for name, file in kept.items()}
    for usual, count in Counter(homes.values()).most_common(1):
        strays = [name for name in searched if homes.get(name, usual) != usual]
        if strays and count >= _NEARLY_ALL * len(kept):
            _warn(strays, kept, f"are not in {usual} with the others, and are taken from elsewhere")
    return wrong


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


def _warn(names: list[str], files: Mapping[str, str], what: str) -> None:
    log.warning(f"{len(names)} image(s) {what}: {some([f'{files[name]} for {name}' for name in names], 2)}.")
