"""`export.json`, which describes an export and lists its other files with their checksums."""

import hashlib
from pathlib import Path
from typing import Any

from purestep.store.checkpoint_format import fields_checksum
from purestep.store.migrations import FORMAT_VERSION, migrate_export_description
from purestep.store.run_folder import EXPORT_DESCRIPTION
from purestep.utils.errors import require
from purestep.utils.files import read_json
from purestep.utils.writing import write_json


def write_description(folder: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Returns it with the checksums of the files that the folder holds by now."""
    written = sorted(file for file in folder.rglob("*") if file.is_file())
    files = {file.relative_to(folder).as_posix(): _digest(file) for file in written}
    fields = {"format_version": FORMAT_VERSION, **description, "files": files}
    write_json(folder / EXPORT_DESCRIPTION, fields | {"checksum": fields_checksum(fields)})
    return fields


def verified_description(folder: Path) -> dict[str, Any]:
    """Returns the export's description, once it has checked every file that is listed there."""
    file = folder / EXPORT_DESCRIPTION
    fields = read_json(file)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    require(type(version) is int, f"{file} was not written by purestep.")
    require(
        fields["format_version"] <= FORMAT_VERSION,
        f"{file} has format version {version}. Upgrade purestep to read it.",
    )
    checksum = fields.pop("checksum", None)
    is_intact = checksum in (None, fields_checksum(fields))
    fields = migrate_export_description(fields)
    require(
        is_intact and {"stage", "step", "rng", "files", "weights_layout"} <= fields.keys(),
        f"{file} is corrupt. Copy it again.",
    )
    for name, digest in fields["files"].items():
        require((folder / name).is_file(), f"{folder / name} is missing. Copy the whole export again.")
        require(
            _digest(folder / name) == digest,
            f"{folder / name} is corrupt: it doesn't match its checksum. Copy it again."
            + " To change a setting, give --gin_bindings." * (name == "config.gin"),
        )
    return fields


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
