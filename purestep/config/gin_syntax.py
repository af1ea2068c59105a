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

from purestep.config.expansion_limits import (
    MAX_DEPTH,
    Link,
    OverLimit,
    ValueSize,
    make_depth_error,
    require_small_expansion,
)
from purestep.utils.errors import UserError, did_you_mean, require
from purestep.utils.files import read_text

_PACKAGE = Path(__file__).parent.parent
CONFIG_ROOT = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent
COMMAND_LINE = "--gin_bindings"
MAX_INCLUDES = 1_000
MAX_BYTES = 5_000_000


@dataclass(frozen=True)
class Reference:
    """A reference to a function or a class, written `@scope/name` or `@scope/name()`.

    Attributes:
        name: the text after the "@", with any scope.
        called: whether brackets follow, so that the reference stands for the call's result.
    """

    name: str
    called: bool


@dataclass(frozen=True)
class Macro:
    """A name for a value: a macro `%name`, a Python constant, or an environment variable `%env/NAME`.

    Attributes:
        name: the text after the "%".
    """

    name: str

    @property
    def variable(self) -> str | None:
        """The name of the environment variable, if it is one."""
        return self.name.removeprefix("env/") if self.name.startswith("env/") else None


class Key(NamedTuple):
    """The left side of a binding, written `scope/selector.parameter`.

    Attributes:
        scope: such as "xe", or empty.
        selector: the name of a function or a class, perhaps with its module, or the name of a macro.
        parameter: the parameter's name. It is empty for a macro.
    """

    scope: str
    selector: str
    parameter: str = ""

    def __str__(self) -> str:
        return f"{self.scope}/{self.selector}.{self.parameter}".strip("/.")


class Binding(NamedTuple):
    """One statement `key = value`.

    Attributes:
        key: what is bound.
        value: a Python literal, which may hold `Reference`s and `Macro`s.
        file: the path of the gin file, or `COMMAND_LINE`.
        line: the number of the line in that file.
    """

    key: Key
    value: Any
    file: str
    line: int

    def where(self) -> str:
        """Returns the binding's file and line, for a message."""
        return self.file if self.file == COMMAND_LINE else f"{self.file}, line {self.line}"


@dataclass
class Config:
    """The content of some gin files, with their includes written out.

    Attributes:
        imports: the names of the modules that they import.
        bindings: the bindings in the order read. A later one overrides an earlier one.
    """

    imports: list[str] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)

    def values(self) -> dict[Key, Any]:
        """Returns the last value that is bound to each key."""
        return {binding.key: binding.value for binding in self.bindings}

    def outside_imports(self) -> list[str]:
        """Returns the imported modules that aren't purestep's."""
        return [name for name in self.imports if name.partition(".")[0] != "purestep"]

    def with_bindings(self, bindings: Sequence[str]) -> "Config":
        """Returns a copy that ends with these `bindings` from the command line, such as "STEPS=5"."""
        reader = _Reader(Config(list(self.imports), list(self.bindings)))
        for binding in bindings:
            reader.add_text(binding.strip(), COMMAND_LINE)
        return reader.finish()

    def text(self) -> str:
        """Returns the whole configuration as one gin file that includes nothing."""
        macros_first = sorted(self.values().items(), key=lambda item: (bool(item[0].parameter), item[0]))
        imports = [f"import {module}" for module in dict.fromkeys(self.imports)]
        return "\n".join([*imports, *(f"{key} = {render(value)}" for key, value in macros_first), ""])


def part_name(selector: str) -> str:
    """Returns a selector without its scope and its module: "Text" for "xe/purestep.Text"."""
    return selector.rpartition("/")[2].rpartition(".")[2]


def render(value: Any) -> str:
    """Returns a binding's value as it is written in a gin file."""
    match value:
        case Reference(name, called):
            return f"@{name}()" if called else f"@{name}"
        case Macro(name):
            return f"%{name}"
        case list():
            return f"[{', '.join(map(render, value))}]"
        case tuple() if len(value) == 1:
            return f"({render(value[0])},)"
        case tuple():
            return f"({', '.join(map(render, value))})"
        case dict():
            return "{" + ", ".join(f"{render(key)}: {render(item)}" for key, item in value.items()) + "}"
        case float() if math.isinf(value):
            return "1e999" if value > 0 else "-1e999"
    return repr(value)


def find_links(value: Any) -> Iterator[Reference | Macro]:
    """Yields the references and macros inside a value."""
    if isinstance(value, Reference | Macro):
        yield value
    elif isinstance(value, dict):
        yield from find_links(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_links(item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the value with `function` applied to each reference, macro, number and text inside it."""
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    return function(value)


def fill_macros(value: Any, values: dict[Key, Any]) -> Any:
    """Returns the value with each macro that `values` binds replaced by what it stands for."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Macro) and Key("", leaf.name) in values:
            return fill_macros(values[Key("", leaf.name)], values)
        return leaf

    return map_leaves(fill, value)


def find(name: str | Path, folder: Path = Path()) -> Path:
    """Returns the path of the gin file `name`: in `folder`, in the current folder, or shipped."""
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
    """Reads the gin `files` in their order, with all that they include."""
    reader = _Reader(Config())
    for file in map(find, files):
        reader.add_file(file, including=())
    return reader.finish()


def parse(text: str, name: str) -> Config:
    """Parses the `text` of a gin file. Messages call the file `name`.

    Example:
        >>> config = parse("Stage.optimizer = @sgd()\\nRATE = 0.1", "own.gin")
        >>> print(config.with_bindings(["RATE=0.5"]).text(), end="")
        RATE = 0.5
        Stage.optimizer = @sgd()
    """
    reader = _Reader(Config())
    reader.add_text(text, name)
    return reader.finish()


def require_few_bytes(size: int, name: str) -> None:
    """Raises if `size` bytes of gin text, of which `name` is the last part, are above the limit."""
    if size > MAX_BYTES:
        raise OverLimit(f"{name} takes the configuration past the limit of {MAX_BYTES:,} bytes.")


class _Reader:
    """Adds files and texts to a configuration. All reading goes through it, so the limits hold everywhere."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._includes = 0
        self._bytes = 0

    def add_file(self, file: Path, including: tuple[Path, ...]) -> None:
        """Adds a file, to which the includes of the files `including` have led."""
        self._count_bytes(file.stat().st_size, str(file))
        self._add_statements(read_text(file), str(file), (*including, file.resolve()))

    def add_text(self, text: str, name: str) -> None:
        """Adds a `text`, which messages call `name`."""
        self._count_bytes(len(text.encode(errors="replace")), name)
        self._add_statements(text, name, ())

    def finish(self) -> Config:
        """Returns all that was added, unless its macros and references would make it too large."""
        require_small_expansion({binding.key: _measure_value(binding) for binding in self._config.bindings})
        return self._config

    def _count_bytes(self, size: int, name: str) -> None:
        self._bytes += size
        require_few_bytes(self._bytes, name)

    def _add_statements(self, text: str, name: str, including: tuple[Path, ...]) -> None:
        for statement in _parse_statements(text, name):
            line = statement.location.line_num
            if isinstance(statement, config_parser.BindingStatement):
                key = Key(statement.scope, statement.selector, statement.arg_name)
                if not key.parameter:  # A macro's scope is part of its name.
                    key = Key("", str(key))
                self._config.bindings.append(Binding(key, statement.value, name, line))
            elif isinstance(statement, config_parser.ImportStatement):
                require(
                    not statement.is_from and not statement.alias,
                    f"{name}, line {line}: write `import MODULE`, which registers all that it defines.",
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


class _SymbolicDelegate(config_parser.ParserDelegate):  # type: ignore[misc]
    """Makes gin's parser keep references and macros as names, so that nothing need be registered yet."""

    def configurable_reference(self, name: str, evaluate: bool) -> Reference:
        return Reference(name, evaluate)

    def macro(self, name: str) -> Macro:
        return Macro(name)


def _parse_statements(text: str, name: str) -> list[Any]:
    try:
        return list(config_parser.ConfigParser(io.StringIO(text + "\n"), _SymbolicDelegate()))
    except RecursionError:
        raise make_depth_error(f"{name}: a value") from None
    except (SyntaxError, tokenize.TokenError, TypeError) as error:
        if "too many nested parentheses" in str(error):  # From Python 3.12 on, the tokenizer stops first.
            raise make_depth_error(f"{name}: a value") from None
        line = getattr(error, "lineno", None)
        if name == COMMAND_LINE:
            where = f"{name}={text!r}"
        elif line:
            where = f"{name}, line {line}"
        else:
            where = name
        raise UserError(
            f"{where}: invalid gin ({' '.join(str(error.args[0]).split())}). Write NAME = VALUE, with text "
            "in quotes, numbers without arithmetic, and True, False and None as in Python."
        ) from None


def _measure_value(binding: Binding) -> ValueSize:
    """Measures a value without recursion, since it may be nested too deeply for that."""
    label = f"{binding.where()}: {binding.key}"
    values = 0
    deepest = str(binding.key).count("/")
    links = []
    waiting = [(binding.value, 0)]
    while waiting:
        value, depth = waiting.pop()
        values += max(len(value), 1) if isinstance(value, str | bytes) else 1
        deepest = max(deepest, depth)
        if isinstance(value, Reference | Macro):
            links.append(Link(value.name, isinstance(value, Macro), depth))
            deepest = max(deepest, depth + value.name.count("/"))
        elif isinstance(value, list | tuple | dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(item, depth + 1) for item in items]
    if deepest > MAX_DEPTH:  # Even a binding that a later one overrides is rendered and copied.
        raise make_depth_error(label)
    return ValueSize(label, values, deepest, tuple(links))
