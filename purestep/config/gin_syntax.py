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

from purestep.config.expansion import MAX_DEPTH, Link, OverLimit, Shape, require_small_expansion, too_deep
from purestep.utils.errors import UserError, did_you_mean, require
from purestep.utils.files import read_text

_PACKAGE = Path(__file__).parent.parent
CONFIG_ROOT = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent
COMMAND_LINE = "--gin_bindings"
MAX_INCLUDES = 1_000
MAX_BYTES = 5_000_000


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
        reader = _Reader(Config(list(self.imports), list(self.bindings)))
        for binding in bindings:
            reader.add_text(binding.strip(), COMMAND_LINE)
        return reader.checked_config()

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
    reader = _Reader(Config())
    for file in map(find, files):
        reader.add_file(file, including=())
    return reader.checked_config()


def parse(text: str, name: str) -> Config:
    reader = _Reader(Config())
    reader.add_text(text, name)
    return reader.checked_config()


def require_few_bytes(size: int, name: str) -> None:
    """Raises if `size` bytes of gin text, of which `name` is the last part, are above the limit."""
    if size > MAX_BYTES:
        raise OverLimit(f"{name} takes the configuration past the limit of {MAX_BYTES:,} bytes.")


class _Reader:
    """Adds files and texts to a configuration. All reading goes through it, so the limits hold everywhere."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._includes = self._bytes = 0

    def add_file(self, file: Path, including: tuple[Path, ...]) -> None:
        self._count_bytes(file.stat().st_size, str(file))
        self._add_statements(read_text(file), str(file), (*including, file.resolve()))

    def add_text(self, text: str, name: str) -> None:
        self._count_bytes(len(text.encode(errors="replace")), name)
        self._add_statements(text, name, ())

    def checked_config(self) -> Config:
        """Returns all that was added, unless its macros and references would make it too large."""
        require_small_expansion({binding.key: _shape_of(binding) for binding in self._config.bindings})
        return self._config

    def _count_bytes(self, size: int, name: str) -> None:
        self._bytes += size
        require_few_bytes(self._bytes, name)

    def _add_statements(self, text: str, name: str, including: tuple[Path, ...]) -> None:
        for statement in _parse_statements(text, name):
            line = statement.location.line_num
            if isinstance(statement, config_parser.BindingStatement):
                key = Key(statement.scope, statement.selector, statement.arg_name)
                self._config.bindings.append(
                    Binding(key if key.parameter else Key("", str(key)), statement.value, name, line)
                )
            elif isinstance(statement, config_parser.ImportStatement):
                plain = not statement.is_from and not statement.alias
                require(
                    plain, f"{name}, line {line}: write `import MODULE`, which registers all that it defines."
                )
                self._config.imports.append(statement.module)
            elif isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, f"{name}, line {line}", including)

    def _include(self, name: str, where: str, including: tuple[Path, ...]) -> None:
        try:
            file = find(name, including[-1].parent if including else Path())
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        require(file.resolve() not in including, f"{where}: {file} includes itself.")
        if len(including) > MAX_DEPTH:
            raise OverLimit(f"{where}: includes are nested more deeply than the limit of {MAX_DEPTH} levels.")
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise OverLimit(
                f"{where}: this takes the configuration past the limit of {MAX_INCLUDES:,} includes. A file "
                "counts each time that it is included."
            )
        self.add_file(file, including)


class _Symbolic(config_parser.ParserDelegate):  # type: ignore[misc]
    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _parse_statements(text: str, name: str) -> list[Any]:
    try:
        return list(config_parser.ConfigParser(io.StringIO(text + "\n"), _Symbolic()))
    except RecursionError:
        raise too_deep(f"{name}: a value") from None
    except (SyntaxError, tokenize.TokenError, TypeError) as error:
        if "too many nested parentheses" in str(error):  # From Python 3.12 on, the tokenizer stops first.
            raise too_deep(f"{name}: a value") from None
        line = getattr(error, "lineno", None)
        where = f"{name}={text!r}" if name == COMMAND_LINE else f"{name}, line {line}" if line else name
        raise UserError(
            f"{where}: invalid gin ({' '.join(str(error.args[0]).split())}). Write NAME = VALUE, with text "
            "in quotes, numbers without arithmetic, and True, False and None as in Python."
        ) from None


def _shape_of(binding: Binding) -> Shape:
    """Measures a value without recursion, since it may be nested too deeply for that."""
    label = f"{binding.where()}: {binding.key}"
    values, deepest, value_links = 0, str(binding.key).count("/"), []
    waiting = [(binding.value, 0)]
    while waiting:
        value, depth = waiting.pop()
        values += max(len(value), 1) if isinstance(value, str | bytes) else 1
        deepest = max(deepest, depth)
        if isinstance(value, Reference | Macro):
            value_links.append(Link(value.name, isinstance(value, Macro), depth))
            deepest = max(deepest, depth + value.name.count("/"))
        elif isinstance(value, list | tuple | dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(item, depth + 1) for item in items]
    if deepest > MAX_DEPTH:  # Even a binding that a later one overrides is rendered and copied.
        raise too_deep(label)
    return Shape(label, values, deepest, tuple(value_links))
