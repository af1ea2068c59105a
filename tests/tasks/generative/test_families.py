"""Tiny models of many families, and the probe that chooses their fast paths."""

import re

import pytest

from purestep.models.pretrained import logits, packed_path, shared_prompt_attention, unpacked_path
from purestep.models.pretrained.fast_paths import PATH_DESCRIPTIONS
from tests import tiny_vlms
from tests.families import check_family
from tests.support import ROOT


def documented_paths(family):
    """Returns those of the table's row that lists the family."""
    rows = (line.split("|") for line in (ROOT / "docs/reference/models.md").read_text().splitlines())
    (paths,) = (cells[1] for cells in rows if len(cells) == 5 and f"`{family}`" in cells[3])
    return re.findall("`(.*?)`", paths)


# Each of these is close to one that every run of the tests checks.
RELATIVES = ["smolvlm", "idefics2", "llava_next", "llava_onevision", "qwen2_vl", "qwen3_vl_moe"]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=pytest.mark.long) if family in RELATIVES else family
        for family in [*tiny_vlms.VISION_FAMILIES, *tiny_vlms.TEXT_FAMILIES]
    ],
)
def test_a_family_keeps_the_laws_with_the_documented_fast_paths(family, tmp_path):
    assert check_family(tiny_vlms.shared(family), tmp_path) == documented_paths(family)


def plant_wrong_attention(monkeypatch):
    attend = shared_prompt_attention.WholeAnswers.attend
    monkeypatch.setattr(
        shared_prompt_attention.WholeAnswers, "attend", lambda *arguments: 1.01 * attend(*arguments)
    )


def plant_wrong_gradient(monkeypatch):
    """The values stay right, but no gradient flows from an answer into the keys of its prompt."""
    grouped = shared_prompt_attention._attend_in_groups
    monkeypatch.setattr(
        shared_prompt_attention,
        "_attend_in_groups",
        lambda f, q, k, v, mask: grouped(f, q, k.detach(), v, mask),
    )


def plant_wrong_decoding(monkeypatch):
    compute = packed_path.compute_logits
    monkeypatch.setattr(packed_path, "compute_logits", lambda *arguments: 1.01 * compute(*arguments))


def plant_wrong_padding(monkeypatch):
    collate = unpacked_path.collate
    monkeypatch.setattr(
        unpacked_path,
        "collate",
        lambda prompts, side="left", pad_token=0: collate(prompts, "left", pad_token),
    )


def plant_wrong_logits(monkeypatch):
    compute = logits.compute_logits
    monkeypatch.setattr(logits, "compute_logits", lambda *arguments: 1.01 * compute(*arguments))


@pytest.mark.parametrize(
    ("plant", "turned_off"),
    [
        (plant_wrong_attention, {"packing"}),
        (plant_wrong_gradient, {"packing"}),
        (plant_wrong_decoding, {"packing"}),
        (plant_wrong_padding, {"batching"}),
        (plant_wrong_logits, {"answer_logits", "packing"}),
    ],
)
def test_the_probe_turns_a_wrong_fast_path_off_and_the_run_stays_right(
    plant, turned_off, monkeypatch, tmp_path
):
    plant(monkeypatch)
    assert set(PATH_DESCRIPTIONS) - set(check_family(tiny_vlms.shared("idefics3"), tmp_path)) == turned_off
