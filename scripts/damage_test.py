"""Damages one file of a run at random, and checks that no command then gives another result in silence.

    python -m scripts.damage_test --cases=300

A command may give the undamaged result, warn of the file, or exit with 2 and name it.
"""

import argparse
import io
import json
import logging
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from purestep.main import main as purestep
from tests import shrunken
from tests.commands import bind, log_lines
from tests.support import cli, contents, write_csv_data

_READERS = ("evaluate", "report", "export")


class Subject:
    """A run of two stages, with assets, frozen weights and sampled texts, stopped after some steps."""

    def __init__(self, folder: Path, stop_after: int) -> None:
        self.folder, self.run, self.original = folder, folder / "run", folder / "original"
        flags = shrunken.arguments("scst", folder, write_csv_data)
        settings = bind("Scst.rewards=[@cider_d]", "scst/Stage.frozen=['backbone.*']")
        cli(*flags, *settings, f"--workdir={self.run}", f"--stop_after={stop_after}")
        shutil.copytree(self.run, self.original)
        self.expected = {}
        for verb, is_resumed in self.verbs(resume_first=False) + self.verbs(resume_first=True)[1:]:
            self.expected[verb, is_resumed] = self.outcome(verb, is_resumed)[2]

    @staticmethod
    def verbs(resume_first: bool) -> list[tuple[str, bool]]:
        readers = [(verb, resume_first) for verb in _READERS]
        return [("resume", True), *readers] if resume_first else [*readers, ("resume", True)]

    def outcome(self, verb: str, is_resumed: bool) -> tuple[int, str, object]:
        """Runs a command, and returns its exit status, its warnings with any error, and its result."""
        page, export = self.folder / "report.html", self.folder / "export"
        shutil.rmtree(export, ignore_errors=True)
        # A page draws the measured speeds, which a resume changes.
        out = self.folder / "report.md" if is_resumed else page
        arguments = {
            "resume": [f"--workdir={self.run}"],
            "evaluate": ["evaluate", self.run],
            "report": ["report", self.run, f"--out={out}"],
            "export": ["export", self.run, export],
        }[verb]
        log, printed = logging.getLogger("purestep"), io.StringIO()
        with (
            mock.patch.object(log, "warning") as warning,
            redirect_stdout(printed),
            redirect_stderr(io.StringIO()),
        ):
            status = purestep([*map(str, arguments), "--json"])
        result = json.loads(printed.getvalue())
        messages = " ".join(
            [*(str(call.args[0]) for call in warning.call_args_list), result.get("error", "")]
        )
        if status:
            return status, messages, None
        written = {
            "resume": lambda: (self._logs(), contents(self.run / "details")),
            "evaluate": lambda: Path(result["predictions"]).read_bytes(),
            "report": out.read_bytes,
            "export": lambda: contents(export),
        }[verb]()
        if verb == "resume":
            written = written[0], {name: x for name, x in written[1].items() if name.endswith(".json")}
        return status, messages, (result, written)

    def _logs(self) -> object:
        """Parsing them also checks that every line is JSON."""
        return log_lines(self.run), log_lines(self.run, "fingerprints.jsonl")

    def damage_a_file(self, rng: random.Random) -> tuple[Path, str]:
        """Damages one file of a fresh copy of the run, and returns that file and what was done to it.

        Each entry of the run folder is as likely as the others, though most files are of checkpoints.
        """
        shutil.rmtree(self.run)
        shutil.copytree(self.original, self.run)
        entry = rng.choice(sorted(path for path in self.run.iterdir() if path.name != ".lock"))
        entry = self.run / "checkpoints" if rng.random() < 0.2 else entry
        files = sorted(filter(Path.is_file, entry.rglob("*")), key=str) if entry.is_dir() else [entry]
        manifests = [file for file in files if file.name == "manifest.json"]
        file = rng.choice(manifests if manifests and rng.random() < 0.3 else files)
        content, how = bytearray(file.read_bytes()), rng.choice(["deleted", "truncated", "changed"])
        place = rng.randrange(len(content) or 1)
        if how == "deleted" or not content:
            file.unlink()
        elif how == "truncated":
            os.truncate(file, place)
        else:  # A changed digit leaves JSON valid, and so is the hardest to notice.
            digits = [index for index, byte in enumerate(content) if byte in b"0123456789"]
            place = rng.choice(digits) if digits and rng.random() < 0.5 else place
            content[place] ^= 1 << rng.choice([0, 0, rng.randrange(8)])
            file.write_bytes(content)
        return file, f"{file.relative_to(self.run)} {how} at byte {place}"


def check(subject: Subject, seed: int) -> Counter[str]:
    """Counts how the commands ended. It raises AssertionError for a wrong ending."""
    rng = random.Random(seed)
    file, damage = subject.damage_a_file(rng)
    # A checkpoint is named by its folder.
    name = next((str(up.parent) for up in (file, *file.parents) if up.name == "state"), file.name)
    name = str(file.parent) if file.name == "manifest.json" else name
    endings: Counter[str] = Counter()
    for verb, is_resumed in subject.verbs(resume_first=rng.random() < 0.5):
        case = f"Case {seed}, {damage}, {verb}"
        try:
            status, messages, result = subject.outcome(verb, is_resumed)
        except Exception as error:
            raise AssertionError(f"{case}: it ended in a traceback.") from error
        if verb == "resume" and status and endings.total() == 0:
            assert status == 2 and name in messages, f"{case}: exit {status}, with {messages!r}"
            return Counter(["refused"])
        is_same = result == subject.expected[verb, is_resumed]
        assert is_same or (status in (0, 2) and name in messages), f"{case}: exit {status}, with {messages!r}"
        if is_same:
            endings["undamaged"] += 1
        else:
            endings["refused" if status else "warned"] += 1
    return endings


def train_subjects(folder: Path) -> list[Subject]:
    """Returns a run that has finished, and one that stands in its second stage."""
    return [Subject(folder / name, steps) for name, steps in (("finished", 1000), ("stopped", 9))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    arguments, endings, failures = parser.parse_args(), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PURESTEP_CACHE"] = f"{folder}/cache"
        both = train_subjects(Path(folder))
        for seed in range(arguments.first, arguments.first + arguments.cases):
            try:
                endings += check(both[seed % 2], seed)
            except AssertionError as error:
                failures += 1
                print(error, repr(error.__cause__ or ""), flush=True)
    counts = ", ".join(f"{count} {ending}" for ending, count in endings.most_common())
    print(f"{failures} of {arguments.cases} cases failed. The other cases' commands: {counts}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
