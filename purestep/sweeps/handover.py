"""Hands a sweep's configuration to its members' processes, so that an edit to a gin file can't reach them."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from purestep.config import gin_syntax
from purestep.config.gin_syntax import Config

_VARIABLE = "PURESTEP_SWEEP_CONFIG"


@contextmanager
def handing_over(config: Config) -> Iterator[dict[str, str]]:
    """Gives the environment variables with which a process gets `config` from `handed_over`."""
    # Each binding keeps its file and line, which tell whether it must have an effect.
    bindings = [(Config([], [binding]).text(), binding.file, binding.line) for binding in config.bindings]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps({"imports": config.imports, "bindings": bindings}))
        yield {_VARIABLE: str(file)}


def handed_over() -> Config | None:
    """Returns the configuration that the sweep has read, if a sweep has started this process."""
    if _VARIABLE not in os.environ:
        return None
    fields = json.loads(Path(os.environ.pop(_VARIABLE)).read_text())
    bindings = [
        gin_syntax.parse(text, file).bindings[0]._replace(line=line)
        for text, file, line in fields["bindings"]
    ]
    return Config(fields["imports"], bindings)
