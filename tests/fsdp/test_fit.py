"""`fit` on several processes, with fsdp and without, against the same call on one."""

import json
import subprocess
from functools import cache

import pytest

from tests.commands import command
from tests.fsdp.programs import run_program
from tests.support import ROOT, assert_same_run

# A wrong order of addition shows only on 4 processes.
ON_FOUR = ("language_model", "lora_in_bf16", "uneven_calls", "contrastive")
ON_TWO = (
    "language_model", "recomputed_by_transformers", "recomputed_around_units", "cross_attention",
    "vision_transformer", "differentiated_early", "unfrozen_later", "several_threads", "with_callback",
    "from_meta", "other_weights_on_each_process", "different_layers_in_the_root",
    "gradient_penalty_without_units", "keeping_callback", "writing_to_data", "repaired",
)  # fmt: skip
REPLICATED = ("uneven_calls", "cross_attention", "reentrant_and_shared", "writing_to_data")
REFUSALS = {
    "different_layers": "have called different layers: process 0 is about to add up the gradient of layers.",
    "read_outside_its_unit": "reads layers.0.up.weight outside a call of its unit",
    "gradient_penalty": "The loss itself differentiates layers.2",
    "reentrant_unit": "layers.0 can't run under a reentrant checkpoint",
    "written_weight": "With fsdp that is a gathered copy",
    "hooked_weight": "for the hook of first.weight",
}
_PROGRAMS = {
    2: [f"fsdp/{name}" for name in (*ON_TWO, *REFUSALS)],
    4: [*(f"fsdp/{name}" for name in ON_FOUR), *(f"replicated/{name}" for name in REPLICATED)],
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Returns a program's run folder and what it has noted. Each group of processes is started only once."""
    root = tmp_path_factory.mktemp("programs")

    @cache
    def launch(processes):
        folder = root / str(processes)
        program = ["-m", "tests.fsdp.programs"]
        line = command(folder, "cpu", *_PROGRAMS[processes], processes=processes, program=program)
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=400, check=False)
        return folder, done

    @cache
    def get_outcome(name, processes=1, mode="plain"):
        if processes == 1:
            return root / mode / name, run_program(name, root / mode, fsdp=mode == "fsdp")
        folder, done = launch(processes)
        folder /= mode
        assert (folder / f"{name}.json").exists(), done.stderr[-6000:]
        return folder / name, json.loads((folder / f"{name}.json").read_text())

    return get_outcome


def assert_as_on_one(outcome, name, processes, mode):
    (expected_run, expected), (run, notes) = outcome(name), outcome(name, processes, mode)
    assert notes.get("digest") == expected["digest"], notes
    assert_same_run(run, expected_run)
    return notes


@pytest.mark.parametrize(("processes", "name"), [*((4, x) for x in ON_FOUR), *((2, x) for x in ON_TWO)])
def test_a_split_state_ends_on_the_bits_of_a_whole_one(outcome, processes, name):
    notes = assert_as_on_one(outcome, name, processes, "fsdp")
    assert notes["split"]
    assert notes["held"] < (0.9 if name == "several_threads" else 1.25 / processes)


def test_one_process_has_those_bits_too(outcome):
    assert not assert_as_on_one(outcome, "language_model", 1, "fsdp")["split"]


def test_the_checkpoints_do_not_depend_on_the_number_of_processes(outcome):
    def read_layout(processes):
        run, _ = outcome("language_model", processes, "fsdp")
        manifest = json.loads((run / "checkpoints/fit/4/manifest.json").read_text())
        return list(manifest["parts"].items()), list(manifest["leaves"].items())

    assert len(read_layout(1)[0]) == 4
    assert read_layout(1) == read_layout(2) == read_layout(4)


@pytest.mark.parametrize("name", REFUSALS)
def test_what_fsdp_would_get_wrong_is_refused(outcome, name):
    assert REFUSALS[name] in outcome(name, 2, "fsdp")[1].get("refusal", "")


@pytest.mark.parametrize("name", REPLICATED)
def test_replicated_gradients_leave_during_the_backward_pass_with_the_same_bits(outcome, name):
    notes = assert_as_on_one(outcome, name, 4, "replicated")
    assert not notes["split"]
    if name == "cross_attention":  # Once the order of their arrival is known, no bucket waits for the end.
        assert notes["early_buckets"] >= 15
    if name == "reentrant_and_shared":
        assert notes["early_buckets"] == 0
