"""What defines a run besides its gin bindings and its data: the user's code, defaults and named files."""

import hashlib
import subprocess
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from purestep.store import migrations
from purestep.store.run_folder import CODE, PROVENANCE, RunFolder
from purestep.utils.errors import UserError
from purestep.utils.user_code import import_root, users_files
from purestep.utils.writing import write_atomically

_OBJECT = "object-"  # No module's name has a hyphen.


@dataclass(frozen=True)
class Provenance:
    """`provenance.json`. It holds digests wherever a value might be a secret. Empty, it knows nothing."""

    effective: dict[str, str] = field(default_factory=dict)  # each parameter's value, bound or not
    code: list[dict[str, str]] = field(default_factory=list)  # each module's SHA-256, again after each edit
    files: dict[str, str] = field(default_factory=dict)  # where each module lay at the last launch
    # The settings that may change on resume, so that a report needn't import the modules to find out.
    mutable: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)  # a digest of each file that a setting names

    @staticmethod
    def of(
        effective: dict[str, str], modules: Iterable[str], objects: Mapping[str, str] = {}
    ) -> "Provenance":
        """`objects` has a digest of each thing that may have no file, such as a notebook's function."""
        files = users_files(modules)
        digests = {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}
        digests |= {f"{_OBJECT}{name}": digest for name, digest in objects.items()}
        return Provenance(effective, [digests], {name: str(file) for name, file in files.items()})

    @staticmethod
    def read(run: RunFolder) -> "Provenance":
        fields = run.read_json(PROVENANCE) if run.checksums.should_exist(PROVENANCE) else None
        try:
            return Provenance(**migrations.migrate_provenance(fields, run.config(), run.path) or {})
        except (TypeError, KeyError) as error:
            raise UserError(f"{run.path / PROVENANCE} is corrupt: {error}.") from None

    def write(self, run: RunFolder) -> None:
        run.write_json(PROVENANCE, asdict(self))

    def copy_code(self, run: RunFolder, imports: Collection[str]) -> None:
        """Keeps a copy of the modules that the gin file `imports`, and of their helpers that git tracks.

        Any other module, and any that git ignores, may be where the user keeps their keys.
        """
        for name, file in self.files.items():
            path, digest = Path(file), self.code[-1][name]
            copy = run.path / copy_of(name, digest)
            if copy.exists() or _asks_git(path, "check-ignore", "--quiet"):
                continue
            if name in imports or _asks_git(path, "ls-files", "--error-unmatch"):
                source = path.read_bytes()
                if hashlib.sha256(source).hexdigest() == digest:
                    write_atomically(copy, source)

    def continued_by(self, now: "Provenance") -> "Provenance":
        """Returns `now`, with the earlier versions of the code, and the digests of files that are gone."""
        code = self.code if self.code[-1:] == now.code else self.code + now.code
        return replace(now, code=code, inputs=self.inputs | now.inputs)

    def folders(self) -> list[str]:
        """Those from which the modules were imported."""
        return list(dict.fromkeys(str(import_root(name, Path(file))) for name, file in self.files.items()))


def _asks_git(file: Path, *question: str) -> bool:
    """Returns whether the git command succeeds for the file. Outside a repository none does."""
    with suppress(OSError):
        command = ["git", "--no-optional-locks", *question, "--", file.name]
        return not subprocess.run(command, cwd=file.parent, capture_output=True, check=False).returncode
    return False


def copy_of(module: str, digest: str) -> str:
    return f"{CODE}/{module}.{digest[:12]}.py"


def changed_code(then: dict[str, str], now: dict[str, str], run: Path | None = None) -> list[str]:
    """Returns a phrase for each module that differs, which names any copy of it that the `run` has kept."""
    changes = []
    for name, digest in then.items():
        if now.get(name) != digest:
            has_copy = run is not None and (run / copy_of(name, digest)).exists()
            copy = f" (see {copy_of(name, digest)})" if has_copy else ""
            changes.append(f"{_called(name)} {'was edited' if name in now else 'is gone'}{copy}")
    return changes + [f"{_called(name)} is new" for name in now if name not in then]


def _called(name: str) -> str:
    return f"the {name.removeprefix(_OBJECT)}" if name.startswith(_OBJECT) else f"the module {name}"
