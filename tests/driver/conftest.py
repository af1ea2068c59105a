import shutil

import pytest

from tests.support import TOY, cli


@pytest.fixture(scope="session")
def _stopped_after_five_steps(tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    cli(TOY, f"--workdir={run}", "--stop_after=5")
    return run


@pytest.fixture
def stopped_run(_stopped_after_five_steps, run):
    """The test's own run of the toy task, which has taken 5 of its 8 steps."""
    return shutil.copytree(_stopped_after_five_steps, run)
