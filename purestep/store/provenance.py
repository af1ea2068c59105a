"""Records what defines a run besides its gin bindings and its data: code, defaults and named files."""

import subprocess
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from purestep.store import migrations
from purestep.store.run_folder import CODE, PROVENANCE, RunFolder
from purestep.utils.errors import UserError
from purestep.utils.hashing import hash_bytes, hash_file
from purestep.utils.user_code import find_user_files, import_root
from purestep.utils.writing import write_atomically

_OBJECT = "object-"  # It starts the name of code that has no file. No module's name has a hyphen.


@dataclass(frozen=True)
class Provenance:
    """A run's `provenance.json`. It holds a digest wherever a value might be a secret.

    With all fields empty, it stands for a provenance that isn't known.

    Attributes:
        effective: each parameter's value as text, whether it is bound or a default.
        code: the digest of each of the user's modules, at the first launch and again after each edit.
        files: the path of each module at the last launch.
        mutable: the settings that may change on resume, so that a report needn't import the modules.
        inputs: the digest of each file that a setting names, by that setting.
    """

    effective: dict[str, str] = field(default_factory=dict)
    code: list[dict[str, str]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    mutable: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(run: RunFolder) -> "Provenance":
        """Reads the provenance of a stored `run`."""
        fields = run.read_json(PROVENANCE) if run.checksums.should_exist(PROVENANCE) else None
        try:
            return Provenance(**migrations.migrate_provenance(fields, run.config(), run.path) or {})
        except (TypeError, KeyError) as error:
            raise UserError(f"{run.path / PROVENANCE} is corrupt: {error}.") from None

    def write(self, run: RunFolder) -> None:
        """Writes the provenance into the folder of `run`."""
        run.write_json(PROVENANCE, asdict(self))

    def copy_code(self, run: RunFolder, imports: Collection[str]) -> None:
        """Copies into `run` the modules that the gin file `imports`, and their helpers that git tracks.

        Any other module, and any that git ignores, may be where the user keeps their keys.
        """
        for name, file in self.files.items():
            path = Path(file)
            digest = self.code[-1][name]
            copy = run.path / _name_copy(name, digest)
            if copy.exists() or _git_succeeds(path, "check-ignore", "--quiet"):
                continue
            if name in imports or _git_succeeds(path, "ls-files", "--error-unmatch"):
                source = path.read_bytes()
                if hash_bytes(source) == digest:
                    write_atomically(copy, source)

    def continue_with(self, now: "Provenance") -> "Provenance":
        """Returns `now`, with the earlier versions of the code, and the digests of files that are gone."""
        code = self.code if self.code[-1:] == now.code else self.code + now.code
        return replace(now, code=code, inputs=self.inputs | now.inputs)

    def folders(self) -> list[str]:
        """Returns the folders from which the modules were imported."""
        return list(dict.fromkeys(str(import_root(name, Path(file))) for name, file in self.files.items()))


def make_provenance(
    effective: dict[str, str], modules: Iterable[str], objects: Mapping[str, str] = {}
) -> Provenance:
    """Returns a provenance with the digests of the user's code as it is now.

    Args:
        effective: each parameter's value as text.
        modules: the modules that the run imports. Those that are the user's count, with what they import.
        objects: a digest of each piece of code that may have no file, such as a notebook's function.
    """
    files = find_user_files(modules)
    digests = {name: hash_file(file) for name, file in files.items()}
    digests |= {f"{_OBJECT}{name}": digest for name, digest in objects.items()}
    return Provenance(effective, [digests], {name: str(file) for name, file in files.items()})


def list_code_changes(then: dict[str, str], now: dict[str, str], run: Path | None = None) -> list[str]:
    """Returns a phrase for each module that differs.

    Args:
        then: the modules' earlier digests, from `Provenance.code`.
        now: their present digests.
        run: a run folder. A phrase names any copy of the earlier module that it has kept.
    """
    changes = []
    for name, digest in then.items():
        if now.get(name) == digest:
            continue
        phrase = f"{_describe_code(name)} {'was edited' if name in now else 'is gone'}"
        if run is not None and (run / _name_copy(name, digest)).exists():
            phrase += f" (see {_name_copy(name, digest)})"
        changes.append(phrase)
    return changes + [f"{_describe_code(name)} is new" for name in now if name not in then]


def _git_succeeds(file: Path, *arguments: str) -> bool:
    """Returns whether the git command succeeds for the file. Outside a repository none does."""
    with suppress(OSError):
        command = ["git", "--no-optional-locks", *arguments, "--", file.name]
        return subprocess.run(command, cwd=file.parent, capture_output=True, check=False).returncode == 0
    return False


def _name_copy(module: str, digest: str) -> str:
    """Returns the path of a module's copy, relative to the run folder."""
    return f"{CODE}/{module}.{digest[:12]}.py"


def _describe_code(name: str) -> str:
    return f"the {name.removeprefix(_OBJECT)}" if name.startswith(_OBJECT) else f"the module {name}"
