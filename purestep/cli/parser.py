"""Finds the command that a command line names, and parses its flags."""

import argparse
import importlib
from collections.abc import Sequence
from typing import NoReturn

from purestep.cli.data_flags import make_data_bindings
from purestep.utils.errors import did_you_mean

# Each command's summary. "train" is not among them, since it is what `purestep` does without a command.
COMMANDS = {
    "inspect": "say what a data set holds, and what is wrong with it",
    "sweep": "train or resume a grid of runs (exit 1 if one fails)",
    "replay": "recompute past steps and check them against the record (exit 1 if they differ)",
    "diff": "show where two runs part (exit 1 if they do)",
    "evaluate": "score a checkpoint, an export or an untuned model, also by your rewards",
    "predict": "run an export or a checkpoint on new files or folders",
    "score": "score a file of captions or answers against references",
    "report": "write one HTML page or a table about runs",
    "export": "write a checkpoint as a model folder that stands alone",
    "cache": "show what the cache holds, or prune it",
}


class _Parser(argparse.ArgumentParser):
    """A parser that answers a mistake with one line, and takes no abbreviated flags."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse_command_line(argv: Sequence[str]) -> argparse.Namespace:
    """Parses the words `argv` that follow `purestep`. After `--help` or a mistake, it exits.

    Returns:
        The flags' values, with the command's name as `command` and its function as `run_command`.

    Example:
        >>> from purestep.cli.parser import parse_command_line
        >>> arguments = parse_command_line(["--gin_file=scst.gin", "--encoding=cp1251"])
        >>> arguments.command, arguments.gin_bindings
        ('train', ["Data.encoding='cp1251'"])
    """
    if argv and not argv[0].startswith("-"):
        command, words = argv[0], argv[1:]
    else:
        command, words = "train", argv
    parser = _make_parser(command)
    if command != "train" and command not in COMMANDS:
        hint = did_you_mean(command, COMMANDS)
        parser.error(f"there is no subcommand {command!r}.{hint} To train, give --gin_file=FILE")

    module = importlib.import_module(f"purestep.cli.{command}")
    module.add_flags(parser)
    parser.set_defaults(command=command, run_command=module.run)
    # The inputs of predict may stand before, between and after its flags.
    arguments = parser.parse_intermixed_args(words) if command == "predict" else parser.parse_args(words)
    if hasattr(arguments, "gin_bindings"):
        arguments.gin_bindings += make_data_bindings(arguments)
    return arguments


def _make_parser(command: str) -> _Parser:
    if command in COMMANDS:
        return _Parser(f"purestep {command}", COMMANDS[command])
    summaries = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    description = "Trains an experiment, or resumes it if the work folder holds it."
    return _Parser("purestep", description, epilog=f"other subcommands:\n{summaries}")
