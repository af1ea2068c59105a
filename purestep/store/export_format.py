"""`export.json`, which describes an export and lists its other files with their checksums."""

import hashlib
from pathlib import Path
from typing import Any

from purestep.base.errors import require
from purestep.base.files import read_json
from purestep.base.writing import write_json
from purestep.store.checkpoint_format import fields_checksum
from purestep.store.run_folder import EXPORT_DESCRIPTION, EXPORTED_WEIGHTS

EXPORT_VERSION = 2  # in a task's own format. Other exports are still of version 1.


def write_description(folder: Path, description: dict[str, Any]) -> dict[str, Any]:
    """Returns it with the checksums of the files that the folder holds by now."""
    written = sorted(file for file in folder.rglob("*") if file.is_file())
    files = {file.relative_to(folder).as_posix(): _digest(file) for file in written}
    weights = {"sha256": files[EXPORTED_WEIGHTS]} if description["format_version"] == 1 else {}
    fields = description | weights | {"files": files}
    write_json(folder / EXPORT_DESCRIPTION, fields | {"checksum": fields_checksum(fields)})
    return fields


def verified_description(folder: Path) -> dict[str, Any]:
    """It checks every file that is listed. An export of release d4ec304 lists only its weights."""
    file = folder / EXPORT_DESCRIPTION
    fields = read_json(file)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    require(type(version) is int, f"{file} was not written by purestep.")
    require(
        fields["format_version"] <= EXPORT_VERSION,
        f"{file} has format version {version}. Upgrade purestep to read it.",
    )
    checksum = fields.pop("checksum", None)
    require(
        checksum in (None, fields_checksum(fields))
        and {"stage", "step", "rng"} <= fields.keys()
        and {"files", "sha256"} & fields.keys(),
        f"{file} is corrupt. Copy it again.",
    )
    for name, digest in (fields.get("files") or {EXPORTED_WEIGHTS: fields["sha256"]}).items():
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
