"""Runs commands in a process with capped memory and time, so that a missing limit can't hang the tests."""

import json
import resource
import subprocess
import sys

from tests.support import ROOT, refused

_MOST_BYTES, _MOST_SECONDS = 4 << 30, 300


def capped_refusals(commands):
    """Returns the message of each command, by its name. They share one process, since torch loads slowly."""
    process = subprocess.run(
        [sys.executable, "-m", "tests.config.capped"],
        input=json.dumps(commands, default=str),
        capture_output=True,
        text=True,
        cwd=ROOT,
        timeout=_MOST_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    print(json.dumps({name: refused(*arguments) for name, arguments in json.load(sys.stdin).items()}))
