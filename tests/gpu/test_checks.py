"""The cases of `make check-gpu`, on the stand-in."""

import pytest

from scripts.gpu_checks.cases import run_case

# Every experiment also has a test of its lifecycle, so a few stand here for the rest.
_ALWAYS = ("fit", "decoding", "memory", "fallback", "wgan")
_LONG = (
    "chat",
    "memes",
    "scst_lengths",
    "scst_fp16",
    "clip_lite",
    "vlm_bf16",
    "two_processes",
    "fsdp_one_gpu",
)


@pytest.mark.parametrize(
    "case",
    [
        *_ALWAYS,
        *(pytest.param(case, marks=pytest.mark.long) for case in _LONG),
    ],
)
def test_the_case_passes(case, capsys):
    failures, printed = run_case(case, is_rehearsal=True), capsys.readouterr().out
    assert not failures and printed.startswith("ok"), printed
