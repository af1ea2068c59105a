"""Writes and verifies `export.json`, which describes an export and lists a digest of each other file."""

from pathlib import Path
from typing import Any

from purestep.store.checksums import seal, unseal
from purestep.store.migrations import FORMAT_VERSION, migrate_export_description
from purestep.store.run_folder import CONFIG, EXPORT_DESCRIPTION
from purestep.utils.errors import UserError, require
from purestep.utils.files import read_json
from purestep.utils.hashing import hash_file
from purestep.utils.writing import write_json


def write_description(folder: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Writes an export's `description`, and returns it with the digests of the files now in `folder`."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    digests = {file.relative_to(folder).as_posix(): hash_file(file) for file in files}
    fields = {"format_version": FORMAT_VERSION, **description, "files": digests}
    write_json(folder / EXPORT_DESCRIPTION, seal(fields))
    return fields


def verify_export(folder: Path) -> dict[str, Any]:
    """Checks every file of the export in `folder`, and returns the export's description."""
    file = folder / EXPORT_DESCRIPTION
    fields = read_json(file)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    require(type(version) is int, f"{file} was not written by purestep.")
    require(
        fields["format_version"] <= FORMAT_VERSION,
        f"{file} has format version {version}. Upgrade purestep to read it.",
    )
    is_intact = fields.get("checksum") is None or unseal(fields) is not None
    fields.pop("checksum", None)
    fields = migrate_export_description(fields)
    require(
        is_intact and {"stage", "step", "rng", "files", "weights_layout"} <= fields.keys(),
        f"{file} is corrupt. Copy it again.",
    )
    for name, digest in fields["files"].items():
        require((folder / name).is_file(), f"{folder / name} is missing. Copy the whole export again.")
        if hash_file(folder / name) != digest:
            hint = " To change a setting, give --gin_bindings." if name == CONFIG else ""
            raise UserError(
                f"{folder / name} is corrupt: it doesn't match its checksum. Copy it again.{hint}"
            )
    return fields
