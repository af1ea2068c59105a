"""`make check-release` holds the same to the runs that the release itself has stored."""

from unittest import mock

import pytest

from purestep.config import amendments, gin_syntax
from purestep.driver.run import open_run
from tests import shrunken
from tests.commands import bind, results
from tests.support import cli


@pytest.mark.parametrize(("file", "released"), amendments._AS_RELEASED.items())
def test_each_amendment_is_a_binding_of_its_file(file, released):
    assert released.keys() <= {
        str(each.key) for each in gin_syntax.read([file]).bindings if each.file == file
    }


def test_the_same_command_resumes_and_forks_a_released_run_without_them(tmp_path):
    def amended(run):
        (stage,) = open_run(run).stages()
        return stage.task.vlbert.flip_regions, list(stage.frozen)

    flags, old, fork, new = shrunken.arguments("vlbert_vqa_v2", tmp_path), *(tmp_path / x for x in "abc")
    with mock.patch("purestep.driver.launch._with_new_defaults", lambda config, *_: config):  # as released
        cli(*flags, f"--workdir={old}", "--stop_after=2")
    for run, more in ((fork, [f"--from={old}", *bind("SEED=1")]), (old, []), (new, [])):
        cli(*flags, *more, f"--workdir={run}", "--stop_after=1")
        cli(*flags, *more, f"--workdir={run}")
        assert results(run)["vqa"]["step"] == 6
    assert amended(old) == amended(fork) == (0.0, [])
    assert amended(new) == (0.5, ["no_image", "hidden_appearance"])
