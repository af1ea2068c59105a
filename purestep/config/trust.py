"""Decides which of the modules that a stored configuration names may be imported.

A run or an export may be somebody else's, and importing a module runs it.
"""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from purestep.utils.cache import cache_dir
from purestep.utils.errors import join_some, require
from purestep.utils.hashing import hash_bytes, hash_file
from purestep.utils.user_code import find_module_file, import_root, imported_names, is_library_file
from purestep.utils.writing import WriteError, write_atomically


def trust_files(files: Iterable[Path]) -> None:
    """Notes that this user has trained with these files, by their content and by their place.

    The place lets a file be edited afterwards, and the content lets it be moved.
    """
    for file in files:
        for note in (_content_note_path(file), _place_note_path(file)):
            with suppress(WriteError):  # The user is then asked for the flag.
                if not note.exists():
                    write_atomically(note, b"")


def require_trusted(
    imports: Sequence[str], search_paths: Sequence[str], folder: Path, own_folders: Collection[Path] = ()
) -> None:
    """Raises unless each module is installed, imported already, or one that this user has trained with.

    It imports none of them.

    Args:
        imports: the modules outside purestep that the configuration names.
        search_paths: further folders in which they will be looked for.
        folder: the run or the export, for the message.
        own_folders: folders that this user is known to have trained from.
    """
    # These can start any program, and no experiment is made of them.
    foreign = [name for name in imports if name.partition(".")[0] in sys.stdlib_module_names]
    waiting = list(imports)
    seen = set(foreign)
    with _extend_search_path(search_paths):
        while waiting:
            name = waiting.pop()
            if name in seen or name in sys.modules:
                continue
            seen.add(name)
            if "." in name:
                waiting.append(name.rpartition(".")[0])
            file = find_module_file(name)
            if file is None or is_library_file(file) or _place_note_path(file).exists():
                continue
            if import_root(name, file) in own_folders and file.stat().st_uid == os.getuid():
                trust_files([file])
            elif _content_note_path(file).exists():
                waiting += imported_names(name, file)  # The files around a copy may be anybody's.
            elif not _is_installed_in_place(name, file):
                foreign.append(str(file))
    require(
        not foreign,
        f"{folder} would import and run {join_some(sorted(foreign), 20)}, which you haven't trained with. "
        "Nothing was run. If you trust that code, add --trust_code, or trust_code=True in Python.",
    )


@contextmanager
def _extend_search_path(search_paths: Sequence[str]) -> Iterator[None]:
    before = list(sys.path)
    sys.path.extend(["", *search_paths])
    try:
        yield
    finally:
        sys.path[:] = before


def _is_installed_in_place(name: str, file: Path) -> bool:
    """Returns whether the file belongs to a project that was installed with `pip install --editable`."""
    for distribution in metadata.distributions(path=list(filter(_is_site_folder, sys.path))):
        origin = distribution.read_text("direct_url.json") or ""
        roots = (import_root(name, file), import_root(name, file).parent)  # A project may have a src folder.
        if '"editable": true' in origin and any(f'"{root.as_uri()}"' in origin for root in roots):
            # A stranger's module may have been unpacked into the project, beside its packages.
            project = distribution.name.lower().replace("-", "_")
            if name.partition(".")[0] in (project, *(distribution.read_text("top_level.txt") or "").split()):
                return True
    return False


def _is_site_folder(entry: str) -> bool:
    return is_library_file(Path(entry, "module.py").resolve())


def _content_note_path(file: Path) -> Path:
    return _notes_folder() / hash_file(file)


def _place_note_path(file: Path) -> Path:
    return _notes_folder() / f"at-{hash_bytes(os.fsencode(file))}"


def _notes_folder() -> Path:
    """Returns the notes' folder. By default it is outside the cache, which people clear without a thought."""
    if os.environ.get("PURESTEP_CACHE"):
        return cache_dir() / "trusted"
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "purestep/trusted"
