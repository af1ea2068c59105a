"""METEOR and SPICE, from pycocoevalcap's Java programs. They run in another process, which may fail."""

import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from purestep.scoring.ptb_tokenizer import words_of

JAVA_SCORES = ("meteor", "spice")
_TIMEOUT_SECONDS = 1800  # Less than the hour that the other processes of a run wait.


class Unavailable(Exception):
    """A score can't be computed here. The message says why."""


def java_score(
    name: str,
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenized: bool = False,
) -> float:
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None or not package.submodule_search_locations:
        raise Unavailable("it needs the extra: pip install 'purestep[java]'")
    if shutil.which("java") is None:
        raise Unavailable("it needs Java")
    # Without this, pycocoevalcap would start a download of 400 MB in the middle of a run.
    if name == "spice" and not any(
        Path(package.submodule_search_locations[0]).glob("spice/lib/stanford*models.jar")
    ):
        raise Unavailable("it needs Stanford's models: python -m pycocoevalcap.spice.get_stanford_models")

    def joined(text: str) -> str:
        return " ".join(words_of(text, tokenized)).replace("|||", "")

    question = json.dumps(
        [[[joined(text)] for text in candidates], [list(map(joined, group)) for group in references]]
    )
    try:
        ran = subprocess.run(
            [sys.executable, "-m", __name__, name],
            input=question,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        return float(ran.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"it failed ({''.join(error.stderr.strip().splitlines()[-1:])})") from None
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        raise Unavailable(f"it failed ({error})") from None


def _answer(name: str) -> None:
    candidates, references = (dict(enumerate(each)) for each in json.load(sys.stdin))
    with redirect_stdout(sys.stderr):
        scorer = getattr(importlib.import_module(f"pycocoevalcap.{name}.{name}"), name.title())()
        try:
            score, _ = scorer.compute_score(references, candidates)
        finally:  # After a failure METEOR keeps a lock, on which its destructor would wait for ever.
            if name == "meteor" and scorer.lock.locked():
                scorer.lock.release()
    print(f"\n{float(score)}")


if __name__ == "__main__":
    _answer(sys.argv[1])
