"""Migrates the JSON files and the checkpoints that an earlier release has written."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from purestep.config import gin_syntax
from purestep.config.gin_syntax import Config, fill_macros
from purestep.config.setting_values import find_private_keys, is_built_in_parameter, parameter_name
from purestep.store.migrations.gin_files import DATA_VERSION
from purestep.store.migrations.versions import FORMAT_VERSION, is_outdated
from purestep.utils.files import read_text
from purestep.utils.reprs import find_quoted_texts, hide_text

Fields = dict[str, Any]  # a JSON object

# Defaults that aren't compared with today's. `migrate_config` may have bound the metric, which is then
# compared as a binding, and `implied_checks` keeps the way to differentiate.
_REPLACED_DEFAULTS = (("Stage.metric", "None"), ("Stage.backward", "'func'"))


def migrate_info(fields: Fields, version: int) -> Fields:
    """Migrates the `fields` of `run.json` from a format `version`.

    Both earlier releases had one arithmetic, and recorded no launches.
    """
    if version == FORMAT_VERSION:
        return fields
    environments = [environment | {"arithmetic": "1"} for environment in fields.get("environments", [])]
    return fields | {"environments": environments}


def migrate_provenance(fields: Fields | None, config: Config, folder: Path) -> Fields | None:
    """Migrates `provenance.json`, which held users' texts as they were.

    Args:
        fields: the file's content, or None if there is none. The first release wrote none.
        config: the run's configuration.
        folder: the run folder.
    """
    if not is_outdated(folder):
        return fields
    if fields is None:
        # Without modules of the user's, it is known that there was no code to record.
        return {"effective": {}, "code": [] if config.outside_imports() else [{}], "files": {}}
    effective = {}
    for name, value in fields["effective"].items():
        if name == DATA_VERSION or (parameter_name(name), value) in _REPLACED_DEFAULTS:
            continue
        part, _, parameter = parameter_name(name).partition(".")
        is_built_in = not name.startswith("%") and is_built_in_parameter(part, parameter, config.imports)
        effective[name] = value if is_built_in else hide_text(value)
    return fields | {"effective": effective}


def migrate_details(details: Fields, config: Config, folder: Path) -> Fields:
    """Migrates the `details` of the run in `folder`, whose score's name held a reward's texts in `config`."""
    if not is_outdated(folder) or not details.get("score"):
        return details
    score = details["score"]
    values = config.values()
    for key in find_private_keys(config):
        for text in find_quoted_texts(gin_syntax.render(fill_macros(values[key], values))):
            score = score.replace(text, hide_text(text))
    return details | {"score": score}


def migrate_asset_index(index: Fields, folder: Path) -> Fields:
    """Migrates the `index` of the assets in `folder`. A setting used to choose how a vocabulary cuts text."""
    if not index or not is_outdated(folder):
        return index
    values = gin_syntax.parse(read_text(folder / "config.gin"), str(folder / "config.gin")).values()
    versions = [value for key, value in values.items() if parameter_name(key) == DATA_VERSION]
    rules = "unicode" if versions and fill_macros(versions[-1], values) == 2 else "spaces"
    return {
        name: {"text_rules": rules} | entry if entry["is_vocabulary"] else entry
        for name, entry in index.items()
    }


def migrate_export_description(fields: Fields) -> Fields:
    """Migrates the `fields` of `export.json`. Its version used to tell how the weights are laid out."""
    if fields["format_version"] == FORMAT_VERSION:
        return fields
    files = fields.get("files")
    if not files:  # The first release listed its weights alone.
        files = {"model.safetensors": fields.get("sha256")}
    layout = "state" if fields["format_version"] == 1 else "task"
    return fields | {"files": files, "weights_layout": layout, "code": None, "calls": [], "environment": {}}


def read_unmerged_arrays(state_folder: Path, names: Iterable[str]) -> dict[str, np.ndarray] | None:
    """Reads a checkpoint that was written under a path with square brackets, and returns None for any other.

    Orbax then left out the index of the whole, though that of its only process is complete.

    Args:
        state_folder: the folder that Orbax has written.
        names: the arrays to read. Those that aren't there are left out.
    """
    part = state_folder / "ocdbt.process_0"
    if (state_folder / "manifest.ocdbt").exists() or not (part / "manifest.ocdbt").exists():
        return None
    import tensorstore

    base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{part}/"}}
    keys = set(tensorstore.KvStore.open(base).result().list().result())
    return {
        name: tensorstore.open({"driver": "zarr", "kvstore": base | {"path": name}}).result().read().result()
        for name in names
        if f"{name}/.zarray".encode() in keys
    }
