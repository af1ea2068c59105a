"""Keeps a run's constants, such as its tokenizer: built once by rank 0, stored, and checked by digest."""

import fnmatch
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from purestep.runtime.process_group import ProcessGroup
from purestep.store import migrations
from purestep.store.checksums import CHECKSUMS, Checksums
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_json
from purestep.utils.hashing import hash_bytes
from purestep.utils.writing import json_bytes, write_atomically

_INDEX = "assets/index.json"


class AssetStore:
    """The folder `assets/` of a run or an export. A task sees it as `Setup.assets`.

    Args:
        run: the folder of the run or the export.
        group: the processes, which must all ask for the same assets in the same order.
        writable: whether a new asset is stored, and a lost one rebuilt.

    Example:
        >>> import tempfile, torch
        >>> with tempfile.TemporaryDirectory() as run:
        ...     group = ProcessGroup(torch.device("cpu"))
        ...     AssetStore(Path(run), group, writable=True).get("words.txt", lambda: b"cat dog")
        ...     AssetStore(Path(run), group, writable=False).get("words.txt", lambda: b"not built again")
        b'cat dog'
        b'cat dog'
    """

    def __init__(self, run: Path, group: ProcessGroup, writable: bool) -> None:
        self._folder = run / "assets"
        self._group = group
        self._writable = writable
        self._checksums = Checksums(run)
        self._contents: dict[tuple[str, str], bytes] = {}  # of each asset so far, by its name and settings
        self._entries: dict[str, dict[str, Any]] = {}  # A read-only run can't put new ones in its index.
        self._is_required = False
        self._is_building = False

    def get(
        self,
        name: str,
        build: Callable[[], bytes],
        with_weights: str = "",
        settings: str = "",
        is_vocabulary: bool = False,
    ) -> bytes:
        """Returns the asset `name` on every process. Rank 0 builds it if the run doesn't have it yet.

        Args:
            name: the asset's file name.
            build: makes its content.
            with_weights: patterns, separated by spaces. The asset goes along to a run that starts from
                tensors whose names match one.
            settings: what it is made for. Asking for a stored asset with other settings is an error.
            is_vocabulary: whether it maps tokens or classes to rows of those tensors.
        """
        entry = {"with_weights": with_weights, "settings": settings, "is_vocabulary": is_vocabulary}
        if is_vocabulary:
            entry["text_rules"] = "unicode"
        self._entries[name] = entry
        if (name, settings) in self._contents:
            return self._contents[name, settings]
        if self._is_building:  # One asset is made from another, and only rank 0 is here.
            return self._read_or_build(name, build, entry)
        self._is_building = True
        try:
            self._contents[name, settings] = self._group.from_rank_0(
                lambda: self._read_or_build(name, build, entry)
            )
        finally:
            self._is_building = False
        return self._contents[name, settings]

    def text_rules(self, name: str) -> str:
        """Returns the name of the rules that cut text into the words of the vocabulary `name`."""
        return self._read_index().get(name, {}).get("text_rules", "unicode")

    @contextmanager
    def require_stored(self) -> Iterator[None]:
        """Within a `with` block, refuses to build assets anew if the folder has lost its index.

        That is for building the model of stored weights, which would talk nonsense with a new tokenizer.
        """
        self._is_required = True
        try:
            yield
        finally:
            self._is_required = False

    def copy_from(self, other_run: Path, tensors: Collection[str] | None) -> None:
        """Copies the assets that belong with the weights that this run starts from.

        Args:
            other_run: the run or the export that has those weights.
            tensors: the names of the tensors that are taken from it. None stands for all.

        Raises:
            UserError: if this run already has another asset of the same name.
        """
        other = AssetStore(other_run, self._group, writable=False)
        for name, entry in other._read_index().items():
            patterns = entry["with_weights"].split()
            if any(tensors is None or fnmatch.filter(tensors, pattern) for pattern in patterns):
                require(
                    self._read_index().get(name, entry) == entry,
                    f"{other_run} has another {name} than the other run that this one starts from.",
                )
                self._store(name, other._read(name), entry)

    def copy_requested(self, folder: Path, rewrite: Callable[[str, bytes], bytes]) -> None:
        """Copies the assets that have been asked for so far.

        Args:
            folder: the export that gets them.
            rewrite: gets each asset's name and content, and returns the content to store. It also gets the
                text of the asset's settings as "settings.txt". If it changes that, the old digest stays.
        """
        other = AssetStore(folder, self._group, writable=True)
        for (name, _), content in self._contents.items():
            entry = self._read_index().get(name, self._entries[name])
            settings = rewrite("settings.txt", entry["settings"].encode()).decode()
            if settings != entry["settings"]:
                entry = entry | {
                    "settings": settings,
                    "settings_sha256": hash_bytes(entry["settings"].encode()),
                }
            other._store(name, rewrite(name, content), entry)

    def rewrite_index(self) -> None:
        """Writes the index as it is read, which is in today's format."""
        if index := self._read_index():
            self._checksums.write(_INDEX, json_bytes(index))

    def agrees_with(self, other_run: Path) -> bool:
        """Returns whether the assets that both this run and `other_run` have are the same."""
        other_index = AssetStore(other_run, self._group, writable=False)._read_index()
        return all(other_index.get(name, entry) == entry for name, entry in self._read_index().items())

    def other_vocabularies(self, other_run: Path) -> list[str]:
        """Returns the patterns of the tensors that follow a vocabulary which `other_run` doesn't hold too."""
        other_index = AssetStore(other_run, self._group, writable=False)._read_index()
        return [
            pattern
            for name, entry in self._read_index().items()
            if entry["is_vocabulary"] and other_index.get(name, {}).get("sha256") != entry["sha256"]
            for pattern in entry["with_weights"].split()
        ]

    def _read_index(self) -> dict[str, Any]:
        file = self._folder / "index.json"
        fault = self._checksums.find_fault(_INDEX)
        require(not fault, f"{fault}. Restore a copy or, if it is right, delete {CHECKSUMS}.")
        return migrations.migrate_asset_index(read_json(file) if file.exists() else {}, self._folder.parent)

    def _read(self, name: str) -> bytes:
        file = self._folder / name
        require(file.is_file(), f"{file} is missing. The run can't be used without it: restore a copy.")
        content = file.read_bytes()
        require(
            hash_bytes(content) == self._read_index()[name]["sha256"],
            f"{file} has changed since the run stored it. Restore a copy.",
        )
        return content

    def _read_or_build(self, name: str, build: Callable[[], bytes], entry: dict[str, Any]) -> bytes:
        if stored := self._read_index().get(name):
            require(
                stored["settings"] == entry["settings"]
                or stored.get("settings_sha256") == hash_bytes(entry["settings"].encode()),
                f"The weights belong with a {name} for {stored['settings']}, not for {entry['settings']}. "
                "Keep that setting, or start a new run without these weights.",
            )
            return self._read_or_rebuild(name, build) if self._writable else self._read(name)
        require(
            not self._is_required or self._read_index(),
            f"{self._folder / 'index.json'} is missing, and the weights need their {name}. Restore the "
            f"folder {self._folder}.",
        )
        content = migrations.implied_asset(name) if self._is_required else None
        if content is None:
            content = build()
        if self._writable:
            self._store(name, content, entry)
        return content

    def _read_or_rebuild(self, name: str, build: Callable[[], bytes]) -> bytes:
        try:
            return self._read(name)
        except UserError:
            content = build()
            if hash_bytes(content) != self._read_index()[name]["sha256"]:
                raise
        logging.getLogger("purestep").warning(
            f"{self._folder / name} was missing or corrupt, and is rebuilt."
        )
        write_atomically(self._folder / name, content)
        return content

    def _store(self, name: str, content: bytes, entry: dict[str, Any]) -> None:
        require(Path(name).name == name != "index.json", f"{name!r} can't be the name of an asset.")
        write_atomically(self._folder / name, content)
        entry = entry | {"sha256": hash_bytes(content)}
        self._checksums.write(_INDEX, json_bytes(self._read_index() | {name: entry}))
