"""Keeps the paths of this machine out of an export, whose assets already hold what was read from them."""

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purestep.config.config import fill_macros
from purestep.config.gin_syntax import Config, map_leaves
from purestep.config.settings import is_built_in_parameter


def find_local_paths(config: Config, further: Sequence[str]) -> dict[str, str]:
    """Returns the last name of each absolute path that the configuration gives to one of purestep's parts.

    `further` are treated alike. What a user's own part does with a path is unknown, so that stays.
    """
    values, texts = config.values(), list[Any](further)
    for key, value in values.items():
        if key.parameter and is_built_in_parameter(
            key.selector.rpartition(".")[2], key.parameter, config.imports
        ):
            map_leaves(texts.append, fill_macros(value, values))

    names = {}
    for text in (x for x in texts if isinstance(x, str) and x and len(x) < 1024 and "\n" not in x):
        path = Path(text)
        # A prompt may start with a slash too.
        if text.startswith(("/", "~/")) and len(path.parts) > (1 if _exists(path) else 2):
            names[text] = path.name
        if (
            _exists(path) and (path.expanduser() / "config.json").exists()
        ):  # A model records where it was found.
            names[str(path.expanduser().resolve())] = path.name
    return dict(sorted(names.items(), key=lambda item: -len(item[0])))  # A path may start with another.


def _exists(path: Path) -> bool:
    try:
        return path.expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def shorten_config(config: Config, names: dict[str, str]) -> Config:
    """Returns the configuration with these paths shortened, apart from those for the user's own parts."""
    values = config.values()

    def shorten(leaf: Any) -> Any:
        return names.get(leaf, leaf) if isinstance(leaf, str) else leaf

    bindings = []
    for binding in config.bindings:
        name, parameter = binding.key.selector.rpartition(".")[2], binding.key.parameter
        value = map_leaves(shorten, binding.value)
        if parameter and not is_built_in_parameter(name, parameter, config.imports):
            filled = fill_macros(binding.value, values)
            value = binding.value if map_leaves(shorten, filled) == filled else filled
        bindings.append(binding._replace(value=value))
    return Config(config.imports, bindings)


def shorten_asset(names: dict[str, str], name: str, content: bytes) -> bytes:
    """Returns the content of a text asset, or of an archive of such, with these paths shortened."""
    if name.endswith((".json", ".txt")):
        for path, last_name in names.items():
            content = content.replace(path.encode(), last_name.encode())
            content = content.replace(json.dumps(path)[1:-1].encode(), json.dumps(last_name)[1:-1].encode())
    elif name.endswith(".zip") and names:
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(copy := io.BytesIO(), "w") as new:
            for entry in old.infolist():
                new.writestr(entry, shorten_asset(names, entry.filename, old.read(entry)))
        return copy.getvalue()
    return content
