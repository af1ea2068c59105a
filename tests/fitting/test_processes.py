"""`fit` under torchrun."""

import subprocess

import pytest

from purestep.fitting.fit import reporting_to_program
from purestep.utils.errors import Stopped
from tests.commands import command, log_lines, results
from tests.fitting import programs
from tests.support import ROOT


def test_two_processes_give_the_same_bits_and_scores(tmp_path):
    programs.main(tmp_path / "1")
    line = command(tmp_path / "2", processes=2, program=["-m", "tests.fitting.programs"])
    subprocess.run(line, cwd=ROOT, check=True, timeout=240)
    runs = sorted(path.name for path in (tmp_path / "1").iterdir())
    assert len(runs) == 4
    for name in runs:
        assert results(tmp_path / "1" / name) == results(tmp_path / "2" / name)
        assert log_lines(tmp_path / "1" / name) == log_lines(tmp_path / "2" / name)


def test_a_lost_contact_with_another_process_is_not_reported_as_a_nan():
    with pytest.raises(RuntimeError, match=r"^Lost contact\.$"), reporting_to_program("replay it"):
        raise Stopped("Lost contact.", 1)
