"""Digests the files that a run reads because a setting names them, such as its starting weights."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from purestep.config.setting_values import is_mutable_on_resume, parameter_name
from purestep.core.digests import combined_digest
from purestep.store.checkpoint_format import read_manifest
from purestep.store.checkpoints import last_trained_stage
from purestep.store.run_folder import EXPORT_DESCRIPTION, RunFolder
from purestep.utils.cache import cache_dir
from purestep.utils.derived_files import file_digest
from purestep.utils.errors import UserError

DATA_FILE = "--data"  # It starts the names of `Provenance.inputs` that are files of the data.
_NAMES_OF_STAGES = ("Stage.name", "Weights.stage")  # A run's folder is often called the same.
_MOST_DATA_FILES = 2_000
_CODE_AND_NOTES = (".py", ".pyc", ".gin", ".md")


def digest_named_files(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest for each setting that names files, runs, exports or Hugging Face models that exist.

    Args:
        arguments: the values in force, by names such as "xe/Weights.path".
    """
    digests = {}
    for name, value in arguments.items():
        items = value if isinstance(value, list | tuple) else [value]
        texts = [item for item in items if isinstance(item, str)]
        if not texts or parameter_name(name) in _NAMES_OF_STAGES or is_mutable_on_resume(name):
            continue
        stage = arguments.get(f"{name.rpartition('.')[0]}.stage") if name.endswith("Weights.path") else None
        parts = [_digest_path(text, stage) for text in texts]
        if all(parts):
            digests[name] = combined_digest({str(index): str(part) for index, part in enumerate(parts)})
    return digests


def _digest_path(text: str, stage: str | None) -> str | None:
    """Returns the digest of the file, the run's `stage` or the model folder that `text` names, if any.

    It also returns None for one that can't be read. Whatever reads that will say why.
    """
    with suppress(OSError, ValueError, RuntimeError, UserError):
        path = Path(text).expanduser()
        if path.is_file():
            return file_digest(path, cache_dir())
        if text and RunFolder(path).is_run():
            checkpoints = last_trained_stage(RunFolder(path), stage)
            manifest = read_manifest(checkpoints.path(checkpoints.best_step()))
            return combined_digest(manifest.digests())
        if text and ((path / EXPORT_DESCRIPTION).exists() or (path / "config.json").exists()):
            files = [file for file in path.iterdir() if _is_content(file) and file.name != EXPORT_DESCRIPTION]
            return combined_digest({file.name: file_digest(file, cache_dir()) for file in files})
    return None


def digest_data_files(data: Path, run: Path) -> dict[str, str]:
    """Returns a digest of each file of `data`, for a task that has no `sources` of its own.

    A folder is left out if it holds very many files, or the `run` and so the user's other work too.
    """
    if data.is_file():
        return {DATA_FILE: file_digest(data, cache_dir())}
    files = list(islice(_walk_content(data), _MOST_DATA_FILES + 1))
    if len(files) > _MOST_DATA_FILES or run.resolve().is_relative_to(data.resolve()):
        return {}
    return {f"{DATA_FILE}/{file.relative_to(data)}": file_digest(file, cache_dir()) for file in files}


def _walk_content(folder: Path) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        children[:] = [name for name in children if not name.startswith(".")]
        yield from filter(_is_content, (Path(parent, name) for name in names))


def _is_content(file: Path) -> bool:
    is_readable = file.is_file() and os.access(file, os.R_OK)
    return is_readable and not file.name.startswith(".") and file.suffix not in _CODE_AND_NOTES
