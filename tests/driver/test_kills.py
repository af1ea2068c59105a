"""A short form of scripts/kill_test.py."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.long
def test_runs_that_are_killed_at_random_end_like_an_unbroken_one():
    command = [sys.executable, "-m", "scripts.kill_test", "--kills=2", "--early_kills=0"]
    assert "All 2 runs ended on the unbroken digest" in subprocess.check_output(command, cwd=ROOT, text=True)
