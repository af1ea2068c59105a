"""METEOR and SPICE, from pycocoevalcap's Java programs. They run in another process, which may fail."""

import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from purestep.scoring.ptb_tokenizer import split_words

JAVA_SCORES = ("meteor", "spice")
_TIMEOUT_SECONDS = 1800  # Less than the hour that the other processes of a run wait.


class ScoreUnavailableError(Exception):
    """The error for a score that can't be computed on this machine. Its message says why."""


def compute_java_score(
    name: str,
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> float:
    """Returns a corpus's METEOR or SPICE.

    Args:
        name: one of `JAVA_SCORES`.
        candidates: one caption for each image.
        references: each image's reference captions.
        tokenized: whether the texts are tokenized already, and so only split at spaces.

    Raises:
        ScoreUnavailableError: if something that the score needs isn't installed, or its program fails.
    """
    _require_installed(name)

    def prepare(text: str) -> str:
        # METEOR's protocol separates texts by these bars.
        return " ".join(split_words(text, tokenized)).replace("|||", "")

    prepared_candidates = [[prepare(text)] for text in candidates]
    prepared_references = [list(map(prepare, group)) for group in references]
    try:
        process = subprocess.run(
            [sys.executable, "-m", __name__, name],
            input=json.dumps([prepared_candidates, prepared_references]),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        return float(process.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        last_line = "".join(error.stderr.strip().splitlines()[-1:])
        raise ScoreUnavailableError(f"it failed ({last_line})") from None
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        raise ScoreUnavailableError(f"it failed ({error})") from None


def _require_installed(name: str) -> None:
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None or not package.submodule_search_locations:
        raise ScoreUnavailableError("it needs the extra: pip install 'purestep[java]'")
    if shutil.which("java") is None:
        raise ScoreUnavailableError("it needs Java")
    # Without this, pycocoevalcap would start a download of 400 MB in the middle of a run.
    folder = Path(package.submodule_search_locations[0])
    if name == "spice" and not any(folder.glob("spice/lib/stanford*models.jar")):
        raise ScoreUnavailableError(
            "it needs Stanford's models: python -m pycocoevalcap.spice.get_stanford_models"
        )


def _score_standard_input(name: str) -> None:
    """Reads the texts as JSON, and prints their score as the last line. It runs in the child process."""
    candidates, references = (dict(enumerate(texts)) for texts in json.load(sys.stdin))
    with redirect_stdout(sys.stderr):
        scorer = getattr(importlib.import_module(f"pycocoevalcap.{name}.{name}"), name.title())()
        try:
            score, _ = scorer.compute_score(references, candidates)
        finally:  # After a failure METEOR keeps a lock, on which its destructor would wait for ever.
            if name == "meteor" and scorer.lock.locked():
                scorer.lock.release()
    print(f"\n{float(score)}")


if __name__ == "__main__":
    _score_standard_input(sys.argv[1])
