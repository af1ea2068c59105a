"""Reads gin files into one flat list of bindings, and writes it back.

gin's own reader isn't used: it can't include a file relative to another, chokes on a BOM, and
recurses without end on a cycle.
"""

import io
import math
import tokenize
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

from purestep.base.errors import UserError, did_you_mean, require
from purestep.base.files import read_text

_PACKAGE = Path(__file__).parent.parent
CONFIG_ROOT = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent
COMMAND_LINE = "--gin_bindings"


@dataclass(frozen=True)
class Reference:
    """`@scope/name` or, if `called`, `@scope/name()`."""

    name: str
    called: bool


@dataclass(frozen=True)
class Macro:
    """`%name`: a macro, a Python constant or, as `%env/NAME`, an environment variable."""

    name: str

    @property
    def variable(self) -> str | None:
        """The name of the environment variable, if it is one."""
        return self.name.removeprefix("env/") if self.name.startswith("env/") else None


class Key(NamedTuple):
    """`scope/selector.parameter`. A macro has only a selector."""

    scope: str
    selector: str
    parameter: str = ""

    def __str__(self) -> str:
        return f"{self.scope}/{self.selector}.{self.parameter}".strip("/.")


class Binding(NamedTuple):
    key: Key
    value: Any
    file: str
    line: int

    def where(self) -> str:
        return self.file if self.file == COMMAND_LINE else f"{self.file}, line {self.line}"


@dataclass
class Config:
    """`bindings` are in the order read, so that a later one overrides an earlier one."""

    imports: list[str] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)

    def values(self) -> dict[Key, Any]:
        return {binding.key: binding.value for binding in self.bindings}

    def outside_imports(self) -> list[str]:
        """Returns the imported modules that aren't purestep's."""
        return [name for name in self.imports if name.partition(".")[0] != "purestep"]

    def overridden(self, bindings: Sequence[str]) -> "Config":
        """With bindings from the command line."""
        config = Config(list(self.imports), list(self.bindings))
        for binding in bindings:
            _add(config, binding.strip(), COMMAND_LINE, ())
        return config

    def text(self) -> str:
        """The whole configuration as one gin file that includes nothing."""
        macros_first = sorted(self.values().items(), key=lambda item: (bool(item[0].parameter), item[0]))
        imports = [f"import {module}" for module in dict.fromkeys(self.imports)]
        return "\n".join([*imports, *(f"{key} = {render(value)}" for key, value in macros_first), ""])


def render(value: Any) -> str:
    match value:
        case Reference(name, called):
            return f"@{name}{'()' * called}"
        case Macro(name):
            return f"%{name}"
        case list():
            return f"[{', '.join(map(render, value))}]"
        case tuple():
            return f"({', '.join(map(render, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{render(key)}: {render(item)}" for key, item in value.items()) + "}"
        case float() if math.isinf(value):
            return "1e999" if value > 0 else "-1e999"
    return repr(value)


def links(value: Any) -> Iterator[Reference | Macro]:
    """The references and macros inside a value."""
    if isinstance(value, Reference | Macro):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from links(item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the value with `function` applied to each reference, macro, number and text inside it."""
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    return function(value)


def find(name: str | Path, folder: Path = Path()) -> Path:
    """Looks in `folder`, then in the current one, then among the files that come with purestep."""
    for candidate in (folder / name, Path(name).expanduser(), CONFIG_ROOT / name):
        if candidate.is_file():
            return candidate
    shipped = (
        f"{kind}/{file.relative_to(CONFIG_ROOT / kind)}"
        for kind in ("experiments", "gin")
        for file in (CONFIG_ROOT / kind).rglob("*.gin")
    )
    raise UserError(f"The gin file {name} doesn't exist.{did_you_mean(str(name), shipped)}")


def read(files: Sequence[str | Path]) -> Config:
    config = Config()
    for file in map(find, files):
        _add(config, read_text(file), str(file), (file.resolve(),))
    return config


def parse(text: str, name: str) -> Config:
    config = Config()
    _add(config, text, name, ())
    return config


class _Symbolic(config_parser.ParserDelegate):  # type: ignore[misc]
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _add(config: Config, text: str, name: str, including: tuple[Path, ...]) -> None:
    try:
        statements = list(config_parser.ConfigParser(io.StringIO(text + "\n"), _Symbolic()))
    except (SyntaxError, tokenize.TokenError, TypeError, RecursionError) as error:
        line = getattr(error, "lineno", None)
        where = f"{name}={text!r}" if name == COMMAND_LINE else f"{name}, line {line}" if line else name
        raise UserError(
            f"{where}: invalid gin ({' '.join(str(error.args[0]).split())}). Write NAME = VALUE, with text "
            "in quotes, and True, False and None as in Python."
        ) from None
    for statement in statements:
        line = statement.location.line_num
        if isinstance(statement, config_parser.BindingStatement):
            key = Key(statement.scope, statement.selector, statement.arg_name)
            config.bindings.append(
                Binding(key if key.parameter else Key("", str(key)), statement.value, name, line)
            )
        elif isinstance(statement, config_parser.ImportStatement):
            plain = not statement.is_from and not statement.alias
            require(
                plain, f"{name}, line {line}: write `import MODULE`, which registers all that it defines."
            )
            config.imports.append(statement.module)
        elif isinstance(statement, config_parser.IncludeStatement):
            try:
                file = find(statement.filename, including[-1].parent if including else Path())
            except UserError as error:
                raise UserError(f"{name}, line {line}: {error}") from None
            require(file.resolve() not in including, f"{name}, line {line}: {file} includes itself.")
            _add(config, read_text(file), str(file), (*including, file.resolve()))
