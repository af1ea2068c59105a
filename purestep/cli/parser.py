"""The subcommands and their flags. This imports nothing heavy, so that `--help` answers at once."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from purestep import __version__
from purestep.cli.data_flags import add_reading_flags, reading_bindings
from purestep.utils.errors import did_you_mean

_SUBCOMMANDS = {
    "inspect": "say what a data set holds, and what is wrong with it",
    "sweep": "train or resume a grid of runs (exit 1 if one fails)",
    "replay": "recompute past steps and check them against the record (exit 1 if they differ)",
    "diff": "show where two runs part (exit 1 if they do)",
    "evaluate": "score a checkpoint and write its predictions",
    "predict": "run an export or a checkpoint on new files or folders",
    "score": "score a file of captions or answers against references",
    "report": "write one HTML page or a table about runs",
    "export": "write a checkpoint as a model folder that stands alone",
    "cache": "show what the cache holds, or prune it",
}
_KINDS = ("captions", "labels", "questions", "conversations", "memes", "relations", "images", "text", "spans")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """The subcommand, which is "train" if none is given, and its arguments."""
    subcommand, rest = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("train", argv)
    parser = _Parser(
        prog="purestep" if subcommand not in _SUBCOMMANDS else f"purestep {subcommand}",
        description=_SUBCOMMANDS.get(
            subcommand, "Trains an experiment, or resumes it if the work folder holds it."
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if subcommand != "train" and subcommand not in _SUBCOMMANDS:
        hint = did_you_mean(subcommand, _SUBCOMMANDS)
        parser.error(f"there is no subcommand {subcommand!r}.{hint} To train, give --gin_file=FILE")
    add = parser.add_argument
    if subcommand == "train":
        _add_training_flags(parser)
    elif subcommand == "sweep":
        _add_sweep_flags(parser)
    elif subcommand == "diff":
        add("run_a", type=Path, help="a run folder, or a file from replay --trace")
        add("run_b", type=Path, help="another of the same kind")
    elif subcommand == "score":
        add("predictions", type=Path, help="such as [{image_id, caption}] or [{question_id, answer}] in JSON")
        add("references", type=Path, help="captions or questions, in any format that --data takes")
        add("--tokenized", action="store_true", help="both are tokenised already: only split at spaces")
        add("--subset", action="store_true", help="allow references that have no prediction")
        for name in ("meteor", "spice"):
            add(f"--{name}", action="store_true", help=f"add {name.upper()}, which needs Java")
    elif subcommand == "inspect":
        add("path", type=Path, help="a folder or an annotation file, as for --data")
        add("--kind", choices=_KINDS, help="what it holds (default: told from the content)")
        add("--model", metavar="NAME", help="show the first example as this pretrained model gets it")
        add("--features", metavar="PATH", help="precomputed features to look for instead of images")
        add(
            "--max_length",
            type=_count,
            metavar="N",
            help="show the fraction of captions that a limit of so many tokens would cut",
        )
        add("--vocabulary_size", type=_count, default=10_000, metavar="N", help="likewise (default: 10000)")
    elif subcommand == "cache":
        add("--prune", action="store_true", help="delete the entries that no live process is using")
    elif subcommand == "report":
        add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
        add("--metric", metavar="SCORE", help="the validation score that chooses (default: the runs' own)")
        add(
            "--out",
            type=Path,
            default=Path("report.html"),
            metavar="FILE",
            help=".html, .md, .csv or .tex (default: report.html)",
        )
    else:
        _add_run_flags(parser, subcommand)
    if subcommand in ("train", "sweep", "replay", "evaluate", "predict", "export"):
        default = "the run's own, if it is there" if subcommand == "replay" else "cuda if there is a GPU"
        add("--device", choices=("cpu", "cuda"), help=f"default: {default}")
    if subcommand in ("train", "replay", "evaluate", "predict", "export"):
        unknown = "modules that you have neither trained with nor installed"
        add("--trust_code", action="store_true", help=f"let a stored configuration import {unknown}")
    add("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    if subcommand in ("train", "sweep", "inspect", "evaluate", "replay", "score"):
        add_reading_flags(parser, with_images=subcommand != "score")
    arguments = parser.parse_intermixed_args(rest) if subcommand == "predict" else parser.parse_args(rest)
    if hasattr(arguments, "gin_bindings"):
        arguments.gin_bindings += reading_bindings(arguments)
    return subcommand, arguments


def _add_experiment_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument
    example = "such as experiments/scst.gin"
    add("--gin_file", action="append", default=[], required=required, metavar="FILE", help=example)
    add(
        "--gin_bindings",
        action="append",
        default=[],
        metavar="BINDING",
        help="such as 'STEPS=100'; repeatable",
    )
    add("--data", type=Path, metavar="PATH", help="a folder or an annotation file (default: built-in data)")


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    _add_experiment_flags(parser, required=True)
    add, add_one = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--workdir", type=Path, required=True, metavar="DIR", help="gets a run folder for each member")
    example = "such as 'SEED=[0, 1, 2]'; repeatable"
    add("--vary", action="append", required=True, metavar="NAME=LIST", help=example)
    add_one("--parallel", type=_positive, default=1, metavar="N", help="runs at a time, spread over the GPUs")
    add_one("--index", type=_count, metavar="K", help="train only this member, counted from 0")
    add_one("--list", action="store_true", help="list the members and their status, and train nothing")


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    _add_experiment_flags(parser, required=False)
    add = parser.add_argument
    add("--workdir", type=Path, metavar="DIR", help="the run folder (default: runs/ and the gin file's name)")
    add("--stop_after", type=_count, metavar="N", help="save and exit after N more steps")
    add("--dry_run", action="store_true", help="try every stage briefly, and estimate time and memory")
    add("--from", type=Path, dest="fork_from", metavar="RUN", help="fork a new run from a saved state of RUN")
    add("--stage", help="with --from (default: the last that has trained)")
    add("--step", type=_count, metavar="N", help="with --from (default: the latest checkpoint)")
    add("--version", action="version", version=__version__)
    parser.epilog = "other subcommands:\n" + "\n".join(
        f"  {subcommand:10}{text}" for subcommand, text in _SUBCOMMANDS.items()
    )


def _add_run_flags(parser: argparse.ArgumentParser, subcommand: str) -> None:
    add = parser.add_argument
    add("run", type=Path, help="a run folder" + " or an export" * (subcommand == "predict"))
    add("--stage", help="default: the last that has trained")
    add(
        "--step",
        type=_count,
        metavar="N",
        help=f"default: the {'last' if subcommand == 'replay' else 'best'}",
    )
    if subcommand == "export":
        add("out", type=Path, help="a new folder")
        add("--merge", action="store_true", help="add a pretrained model's LoRA adapter into its weights")
        add("--trained_on", action="store_true", help="include a digest of each training image")
    elif subcommand == "replay":
        add(
            "--all",
            action="store_true",
            help="recompute every step, not only those since the last checkpoint",
        )
        add("--data", type=Path, metavar="PATH", help="where the run's data lies now")
        add("--trace", type=Path, metavar="FILE", help="write the step's operator hashes, for diff")
    elif subcommand == "evaluate":
        add(
            "--split",
            choices=("train", "val", "test", "all"),
            help="default: all of other --data; else test, or val",
        )
        add("--data", type=Path, metavar="PATH", help="other data than the run's")
        add("--out", type=Path, metavar="FILE", help="for the predictions (default: in the run folder)")
    else:
        add(
            "inputs",
            type=Path,
            nargs="*",
            metavar="PATH",
            help="images, folders or files of conversations; for a GAN, where to draw",
        )
        add("--text", action="append", default=[], help="a question, a meme's words or a class; repeatable")
        add("--count", type=_count, metavar="N", help="how many samples a GAN draws (default: 25)")
    add("--gin_bindings", action="append", default=[], metavar="BINDING", help="such as 'Decoding.beams=5'")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 up")
    return int(text)


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 up")
    return int(text)
