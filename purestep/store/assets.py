"""A run's constants, such as its tokenizer: built once by rank 0, stored, and checked by digest."""

import fnmatch
import hashlib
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
from purestep.utils.writing import json_bytes, write_atomically

_INDEX = "assets/index.json"


class AssetStore:
    def __init__(self, run: Path, group: ProcessGroup, writable: bool) -> None:
        self._folder, self._group, self._writable = run / "assets", group, writable
        self._checksums, self._is_required = Checksums(run), False
        self._shared: dict[tuple[str, str], bytes] = {}
        self._entries: dict[str, dict[str, Any]] = {}  # A read-only run can't put new ones in its index.
        self._building = False

    def get(
        self,
        name: str,
        build: Callable[[], bytes],
        with_weights: str = "",
        settings: str = "",
        is_vocabulary: bool = False,
    ) -> bytes:
        entry = {"with_weights": with_weights, "settings": settings, "is_vocabulary": is_vocabulary}
        if is_vocabulary:
            entry["text_rules"] = "unicode"
        self._entries[name] = entry
        if (name, settings) in self._shared:
            return self._shared[name, settings]
        if self._building:  # One asset is made from another, and only rank 0 is here.
            return self._read_or_build(name, build, entry)
        self._building = True
        try:
            self._shared[name, settings] = self._group.from_rank_0(
                lambda: self._read_or_build(name, build, entry)
            )
        finally:
            self._building = False
        return self._shared[name, settings]

    def text_rules(self, name: str) -> str:
        """Returns the name of the rules that cut text into the words of the vocabulary `name`."""
        return self._index().get(name, {}).get("text_rules", "unicode")

    @contextmanager
    def required(self) -> Iterator[None]:
        """For building the model of stored weights, which would talk nonsense with a new tokenizer."""
        self._is_required = True
        try:
            yield
        finally:
            self._is_required = False

    def copy_from(self, other_run: Path, tensors: Collection[str] | None) -> None:
        """Copies the assets that belong with these `tensors` of another run or an export, or with any."""
        other = AssetStore(other_run, self._group, writable=False)
        for name, entry in other._index().items():
            if any(
                tensors is None or fnmatch.filter(tensors, each) for each in entry["with_weights"].split()
            ):
                require(
                    self._index().get(name, entry) == entry,
                    f"{other_run} has another {name} than the other run that this one starts from.",
                )
                self._store(name, other._read(name), entry)

    def copy_requested(self, folder: Path, rewrite: Callable[[str, bytes], bytes]) -> None:
        """Copies the assets that have been asked for so far.

        `rewrite(name, content)` may change each, and the text of its settings, whose digest then stays.
        """
        other = AssetStore(folder, self._group, writable=True)
        for (name, _), content in self._shared.items():
            entry = self._index().get(name, self._entries[name])
            settings = rewrite("settings.txt", entry["settings"].encode()).decode()
            if settings != entry["settings"]:
                entry = entry | {"settings": settings, "settings_sha256": _digest(entry["settings"].encode())}
            other._store(name, rewrite(name, content), entry)

    def rewrite_index(self) -> None:
        """Writes the index as it is read, which is in today's format."""
        if index := self._index():
            self._checksums.write(_INDEX, json_bytes(index))

    def agrees_with(self, other_run: Path) -> bool:
        """Whether the assets that both runs have are the same."""
        theirs = AssetStore(other_run, self._group, writable=False)._index()
        return all(theirs.get(name, entry) == entry for name, entry in self._index().items())

    def other_vocabularies(self, source: Path) -> list[str]:
        """The patterns of the tensors that follow a vocabulary which `source` doesn't hold too."""
        theirs = AssetStore(source, self._group, writable=False)._index()
        return [
            pattern
            for name, entry in self._index().items()
            if entry["is_vocabulary"] and theirs.get(name, {}).get("sha256") != entry["sha256"]
            for pattern in entry["with_weights"].split()
        ]

    def _index(self) -> dict[str, Any]:
        file, fault = self._folder / "index.json", self._checksums.fault(_INDEX)
        require(not fault, f"{fault}. Restore a copy or, if it is right, delete {CHECKSUMS}.")
        return migrations.migrate_asset_index(read_json(file) if file.exists() else {}, self._folder.parent)

    def _read(self, name: str) -> bytes:
        file = self._folder / name
        require(file.is_file(), f"{file} is missing. The run can't be used without it: restore a copy.")
        content = file.read_bytes()
        require(
            _digest(content) == self._index()[name]["sha256"],
            f"{file} has changed since the run stored it. Restore a copy.",
        )
        return content

    def _read_or_build(self, name: str, build: Callable[[], bytes], entry: dict[str, Any]) -> bytes:
        if stored := self._index().get(name):
            require(
                stored["settings"] == entry["settings"]
                or stored.get("settings_sha256") == _digest(entry["settings"].encode()),
                f"The weights belong with a {name} for {stored['settings']}, not for {entry['settings']}. "
                "Keep that setting, or start a new run without these weights.",
            )
            return self._read_or_rebuild(name, build) if self._writable else self._read(name)
        require(
            not self._is_required or self._index(),
            f"{self._folder / 'index.json'} is missing, and the weights need their {name}. Restore the "
            f"folder {self._folder}.",
        )
        implied = migrations.implied_asset(name) if self._is_required else None
        content = implied or build()
        if self._writable:
            self._store(name, content, entry)
        return content

    def _read_or_rebuild(self, name: str, build: Callable[[], bytes]) -> bytes:
        try:
            return self._read(name)
        except UserError:
            content = build()
            if _digest(content) != self._index()[name]["sha256"]:
                raise
        logging.getLogger("purestep").warning(
            f"{self._folder / name} was missing or corrupt, and is rebuilt."
        )
        write_atomically(self._folder / name, content)
        return content

    def _store(self, name: str, content: bytes, entry: dict[str, Any]) -> None:
        require(Path(name).name == name != "index.json", f"{name!r} can't be the name of an asset.")
        write_atomically(self._folder / name, content)
        entry = entry | {"sha256": _digest(content)}
        self._checksums.write(_INDEX, json_bytes(self._index() | {name: entry}))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
