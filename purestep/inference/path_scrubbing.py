"""Keeps the paths of this machine out of an export, whose assets already hold what was read from them."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purestep.config.gin_syntax import Config, Key, fill_macros, map_leaves
from purestep.config.setting_values import is_built_in_parameter

_LONGEST_PATH = 1023  # characters


def find_local_paths(config: Config, further_paths: Sequence[str]) -> dict[str, str]:
    """Returns a short name for each absolute path that a configuration gives to one of purestep's parts.

    What a user's own part does with a path is unknown, so such a path stays.

    Args:
        config: the configuration to export.
        further_paths: paths that the task has read, though no binding names them.

    Returns:
        The last part of each path, by the path. The longest come first, since a path may start with another.
    """
    values = config.values()
    leaves: list[Any] = list(further_paths)
    for key, value in values.items():
        if key.parameter and _is_built_in(key, config):
            map_leaves(leaves.append, fill_macros(value, values))

    short_names = {}
    for text in leaves:
        if not isinstance(text, str) or not 0 < len(text) <= _LONGEST_PATH or "\n" in text:
            continue
        path = Path(text)
        exists = _exists(path)
        # A prompt may start with a slash too, so a path that doesn't exist needs more parts to count.
        fewest_parts = 2 if exists else 3
        if text.startswith(("/", "~/")) and len(path.parts) >= fewest_parts:
            short_names[text] = path.name
        # A pretrained model's files record where the model was found.
        if exists and (path.expanduser() / "config.json").exists():
            short_names[str(path.expanduser().resolve())] = path.name
    return dict(sorted(short_names.items(), key=lambda item: -len(item[0])))


def shorten_config(config: Config, short_names: dict[str, str]) -> Config:
    """Returns `config` with `short_names` in place of their paths, except in the user's own parts."""
    values = config.values()

    def shorten(leaf: Any) -> Any:
        return short_names.get(leaf, leaf) if isinstance(leaf, str) else leaf

    bindings = []
    for binding in config.bindings:
        if not binding.key.parameter or _is_built_in(binding.key, config):
            value = map_leaves(shorten, binding.value)
        else:
            # The user's part may get its path through a macro, which is shortened.
            full_value = fill_macros(binding.value, values)
            holds_a_path = map_leaves(shorten, full_value) != full_value
            value = full_value if holds_a_path else binding.value
        bindings.append(binding._replace(value=value))
    return Config(config.imports, bindings)


def shorten_asset(short_names: dict[str, str], name: str, content: bytes) -> bytes:
    """Returns the content of a text asset, or of a zip archive of such, with the paths shortened.

    Args:
        short_names: what `find_local_paths` has returned.
        name: the asset's file name, whose ending tells its kind. Other kinds stay as they are.
        content: the asset's bytes.
    """
    if name.endswith((".json", ".txt")):
        for path, short_name in short_names.items():
            content = content.replace(path.encode(), short_name.encode())
            content = content.replace(_escape_as_in_json(path), _escape_as_in_json(short_name))
    elif name.endswith(".zip") and short_names:
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(content)) as original, zipfile.ZipFile(buffer, "w") as copy:
            for entry in original.infolist():
                copy.writestr(entry, shorten_asset(short_names, entry.filename, original.read(entry)))
        return buffer.getvalue()
    return content


def _is_built_in(key: Key, config: Config) -> bool:
    return is_built_in_parameter(key.selector.rpartition(".")[2], key.parameter, config.imports)


def _exists(path: Path) -> bool:
    try:
        return path.expanduser().exists()
    except (OSError, RuntimeError, ValueError):  # Any text may have been taken for a path.
        return False


def _escape_as_in_json(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()
