"""The flags that several commands have."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def add_experiment(parser: ArgumentParser, needs_gin_file: bool) -> None:
    """Adds `--gin_file`, `--gin_bindings` and `--data`, which together say what to train.

    Args:
        parser: the command's parser.
        needs_gin_file: whether `--gin_file` must be given.
    """
    parser.add_argument(
        "--gin_file",
        action="append",
        default=[],
        required=needs_gin_file,
        metavar="FILE",
        help="such as experiments/scst.gin",
    )
    add_bindings(parser, "such as 'STEPS=100'; repeatable")
    parser.add_argument(
        "--data", type=Path, metavar="PATH", help="a folder or an annotation file (default: built-in data)"
    )


def add_checkpoint(
    parser: ArgumentParser,
    run_help: str = "a run folder",
    default_step: str = "the best",
    needs_run: bool = True,
) -> None:
    """Adds the run folder, `--stage` and `--step`, which together name a checkpoint.

    Args:
        parser: the command's parser.
        run_help: what `--help` says about the folder.
        default_step: what `--help` names as the default of `--step`.
        needs_run: whether the folder must be given.
    """
    parser.add_argument("run", type=Path, nargs=None if needs_run else "?", help=run_help)
    parser.add_argument("--stage", help="default: the last that has trained")
    parser.add_argument("--step", type=parse_count, metavar="N", help=f"default: {default_step}")


def add_bindings(parser: ArgumentParser, help_text: str = "such as 'Decoding.beams=5'") -> None:
    """Adds `--gin_bindings` to `parser`, with `help_text` for `--help`."""
    parser.add_argument("--gin_bindings", action="append", default=[], metavar="BINDING", help=help_text)


def add_device(parser: ArgumentParser, default_text: str = "cuda if there is a GPU") -> None:
    """Adds `--device` to `parser`, with `default_text` as the default that `--help` names."""
    parser.add_argument("--device", choices=("cpu", "cuda"), help=f"default: {default_text}")


def add_trust_code(parser: ArgumentParser) -> None:
    """Adds `--trust_code` to `parser`."""
    parser.add_argument(
        "--trust_code",
        action="store_true",
        help="let a stored configuration import modules that you have neither trained with nor installed",
    )


def add_json(parser: ArgumentParser) -> None:
    """Adds `--json` to `parser`. Every command must have it."""
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, and nothing else, on standard output"
    )


def parse_count(text: str) -> int:
    """Returns a flag's `text` as an integer from 0 up."""
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not an integer from 0 up")
    return int(text)


def parse_positive_count(text: str) -> int:
    """Returns a flag's `text` as an integer from 1 up."""
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not an integer from 1 up")
    return int(text)
