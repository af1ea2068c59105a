from unittest import mock

import pytest

from purestep.driver.recording import training_warnings


@pytest.mark.parametrize(("waits", "warnings"), [([9, 1, 1, 1, 1], 0), ([1, 9, 9, 9, 9], 1), ([9, 9], 0)])
def test_a_run_that_mostly_waits_for_data_is_told_once(waits, warnings):
    watch = training_warnings.DataWatch(workers=3)
    with mock.patch.object(training_warnings.log, "warning") as warning:
        for waited in waits:
            watch.observe(10, waited)
    assert warning.call_count == warnings
    assert all(
        "90% of the time" in text and "WORKERS, which is 3" in text for (text,), _ in warning.call_args_list
    )
