"""Every experiment on the stand-in. Each precision has a file, so that two processes can share them."""

import pytest

from tests import shrunken
from tests.gpu.lifecycle import check_lifecycle


@pytest.mark.parametrize("name", shrunken.EXPERIMENTS)
def test_it_trains_resumes_evaluates_exports_and_predicts(name, gpu, tmp_path):
    check_lifecycle(name, "bf16", tmp_path, gpu)
