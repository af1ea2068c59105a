import pytest

from tests.support import TOY, cli


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run of the toy task. Tests must leave it as it is."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    cli(TOY, f"--workdir={run}")
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
