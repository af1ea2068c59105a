"""Works out what an earlier release did without recording it, where today's purestep keeps a record."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from purestep.config.gin_syntax import Config
from purestep.config.preview import walk_fields
from purestep.data.images.file_search import files_below
from purestep.store.migrations.gin_files import bind_default, preview_stages
from purestep.store.migrations.versions import is_outdated
from purestep.task import Sources
from purestep.utils import archives
from purestep.utils.errors import UserError
from purestep.utils.files import read_json, read_text

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".token", ".caption", ".json", ".jsonl")


def with_implied_encoding(config: Config, folder: Path, data: str | None) -> Config:
    """Binds Windows-1252 for a run whose data was read so. Earlier releases fell back on it unasked.

    Args:
        config: the configuration that is about to be built.
        folder: the run folder.
        data: the path that is read now. Other data than the run's own gets no such guess.
    """
    if not (data and (folder / "run.json").exists() and is_outdated(folder)):
        return config
    was_guessed = data == read_json(folder / "run.json").get("data")  # Not every reading was recorded.
    with suppress(UserError, LookupError, TypeError):
        was_guessed = any("cp1252" in plan["encodings"] for plan in read_json(folder / "reading.json"))
    if not (was_guessed and _needs_code_page(Path(data))):
        return config
    return Config(config.imports, [bind_default(config, "Data.encoding", "cp1252"), *config.bindings])


def _needs_code_page(data: Path) -> bool:
    """Returns whether some of the data's text files aren't Unicode, and the others are plain ASCII."""
    suffixes = (*_TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES))
    files = files_below(data, suffixes, 3) if archives.is_dir(data) else [str(data)]
    has_other_encoding = False
    for file in files:
        if not file.lower().endswith(suffixes):
            continue
        try:
            if not read_text(Path(file)).isascii():
                return False
        except UserError:
            has_other_encoding = True
    return has_other_encoding


def implied_checks(folder: Path, stages: Iterable[str]) -> dict[str, Any]:
    """Returns the `checks.json` of these `stages` for a run `folder` without one.

    Earlier releases differentiated with `torch.func`.
    """
    return {stage: {"backward": "func"} for stage in stages} if is_outdated(folder) else {}


def implied_asset(name: str) -> bytes | None:
    """Returns the content of the asset `name` if a release computed with it but didn't store it."""
    if name != "fast_paths.json":
        return None
    # There was no probe, and the few families of pretrained models all took every path.
    paths = ("tower_once", "answer_logits", "batching", "key_value_cache", "packing")
    return json.dumps(dict.fromkeys(paths, True) | {"squashing": [1.0, None]}, indent=1).encode()


def find_training_folders(folder: Path, recorded: Iterable[str]) -> list[Path]:
    """Returns the folders whose modules count as trained with, since earlier releases kept no note of those.

    Args:
        folder: the run folder.
        recorded: the absolute paths that the run has stored. A stranger's modules arrive at other paths.
    """
    if not is_outdated(folder):
        return []
    return [path for path in map(Path, recorded) if not path.is_relative_to(folder.resolve())]


def reconstruct_stages(
    config: Config, trained: list[str], sources: Sources, folder: Path
) -> tuple[list[Any], dict[str, Sources]]:
    """Returns what `lineage.make_history` needs for a folder without `trained_on.json`.

    Args:
        config: the folder's configuration.
        trained: the names of the stages that it has trained.
        sources: the digests of its data, which join those of all stages.
        folder: the run or the export.

    Returns:
        A preview of each of the experiment's stages, and the sources of each stage in `trained`.
    """
    stages = preview_stages(config)
    previewed_names = {stage.name for stage in stages}
    stages += [SimpleNamespace(name=name) for name in trained if name not in previewed_names]
    for stage in stages:
        _resolve_relative_paths_(stage, folder)

    training_on_val = {stage.name for stage in stages if "val" in getattr(stage, "train_on", ())}
    # "train" also lists the val images that only some stages train on.
    without_val = {}
    for name, parts in sources.items():
        is_val_too = name.startswith("train/") and f"val/{name.removeprefix('train/')}" in sources
        if not (training_on_val and is_val_too):
            without_val[name] = parts
    return stages, {name: sources if name in training_on_val else without_val for name in trained}


def _resolve_relative_paths_(stage: Any, folder: Path) -> None:
    """Makes the paths of weights in a stage's preview absolute, where it can find them.

    The folder that a relative path counted from wasn't stored. It is usually one that holds the run.
    """
    for owner, field in walk_fields(stage):
        value = getattr(owner, field)
        if field in ("path", "weights", "start_from") and isinstance(value, str):
            candidates = (base / Path(value).expanduser() for base in folder.resolve().parents)
            setattr(owner, field, str(next(filter(Path.exists, candidates), value)))
