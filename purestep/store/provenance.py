"""What defines a run besides its gin bindings and its data: the user's code, constants and defaults."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from purestep.base.errors import UserError
from purestep.base.user_code import users_files
from purestep.base.writing import write_atomically
from purestep.store.run_folder import CODE, PROVENANCE, RunFolder

_OBJECT = "object-"  # No module's name has a hyphen.


@dataclass(frozen=True)
class Provenance:
    """`provenance.json`. Runs of release d4ec304 get one when they resume."""

    effective: dict[str, str]  # the value of each parameter in each scope, bound or not
    code: list[dict[str, str]]  # each module's SHA-256, again whenever a launch finds other code
    files: dict[str, str]  # where each module lay at the last launch
    sources: dict[str, bytes] = field(default_factory=dict)  # of the latest code. They are stored as copies.
    # The settings that may change on resume, so that a report needn't import the modules to find out.
    mutable: list[str] = field(default_factory=list)

    @staticmethod
    def of(
        effective: dict[str, str], modules: Iterable[str], objects: Mapping[str, str] = {}
    ) -> "Provenance":
        """`objects` has a description of each thing that may have no file, such as a notebook's function."""
        files = users_files(modules)
        sources = {name: file.read_bytes() for name, file in files.items()}
        sources |= {f"{_OBJECT}{name}": text.encode(errors="replace") for name, text in objects.items()}
        digests = {name: hashlib.sha256(source).hexdigest() for name, source in sources.items()}
        return Provenance(effective, [digests], {name: str(file) for name, file in files.items()}, sources)

    @staticmethod
    def read(run: RunFolder) -> "Provenance | None":
        file = run.path / PROVENANCE
        try:
            return Provenance(**run.read_json(PROVENANCE)) if run.checksums.should_exist(PROVENANCE) else None
        except TypeError as error:
            raise UserError(f"{file} is corrupt: {error}.") from None

    def write(self, run: RunFolder) -> None:
        """With a copy of each module."""
        for name, digest in self.code[-1].items():
            copy = run.path / copy_of(name, digest)
            if not copy.exists() or copy.read_bytes() != self.sources[name]:
                write_atomically(copy, self.sources[name])
        run.write_json(PROVENANCE, {name: value for name, value in vars(self).items() if name != "sources"})

    def continued_by(self, now: "Provenance") -> "Provenance":
        code = self.code if self.code[-1] == now.code[-1] else self.code + now.code
        return replace(now, code=code)

    def folders(self) -> list[str]:
        """Those from which the modules were imported."""
        depths = {name: name.count(".") + file.endswith("__init__.py") for name, file in self.files.items()}
        return list(dict.fromkeys(str(Path(file).parents[depths[name]]) for name, file in self.files.items()))


def copy_of(module: str, digest: str) -> str:
    return f"{CODE}/{module}.{digest[:12]}.{'txt' if module.startswith(_OBJECT) else 'py'}"


def changed_code(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """For each module that differs, a phrase that says how."""
    edited = [
        f"{_called(name)} {'was edited' if name in now else 'is gone'} (see {copy_of(name, digest)})"
        for name, digest in then.items()
        if now.get(name) != digest
    ]
    return edited + [f"{_called(name)} is new" for name in now if name not in then]


def _called(name: str) -> str:
    return f"the {name.removeprefix(_OBJECT)}" if name.startswith(_OBJECT) else f"the module {name}"
