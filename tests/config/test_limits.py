import inspect
import re
import shutil

import pytest
import torch

import purestep
from purestep.config import gin_registry, gin_syntax
from purestep.config.build import build_experiment
from purestep.config.expansion_limits import MAX_DEPTH
from purestep.config.preview import preview_experiment
from purestep.utils import size_limits
from purestep.utils.errors import UserError
from tests.commands import bind
from tests.config.capped import capped_refusals
from tests.support import ROOT, TOY, cli


def macros(count, value, last="1"):
    """Returns the macros M0 to M`count`, where `value` has NEXT for the following one."""
    lines = [f"M{n} = {value.replace('NEXT', f'%M{n + 1}')}" for n in range(count)]
    return "\n".join([*lines, f"M{count} = {last}\n"])


def references(count, value):
    lines = [f"s{n}/chain.transforms = {value.replace('NEXT', f'@s{n + 1}/chain()')}" for n in range(count)]
    return "\n".join([*lines, f"s{count}/chain.transforms = [@adam()]", "Stage.optimizer = @s0/chain()\n"])


def write_includes(folder, count, times):
    folder.mkdir()
    for n in range(count):
        (folder / f"{n}.gin").write_text(f"include '{n + 1}.gin'\n" * times)
    (folder / f"{count}.gin").write_text("SEED = 1\n")
    return folder / "0.gin"


TEXTS = {
    "doubling macros": (macros(30, "[NEXT, NEXT]") + "Stage.frozen = %M0", "limit of 100,000 uses"),
    "doubling references": (references(20, "[NEXT, NEXT]"), "limit of 100,000 uses"),
    "a repeated long text": (macros(10, "[NEXT, NEXT]", repr("a" * 10**6)), "limit of 20,000,000 values"),
    "a chain of macros": (macros(2000, "NEXT") + "STEPS = %M0", "limit of 64 levels"),
    "a chain of references": (references(2000, "[NEXT]"), "limit of 64 levels"),
    "a nested value": (f"Stage.frozen = {'[' * 100}{']' * 100}\nStage.frozen = []", "limit of 64 levels"),
    "a value too nested to parse": (f"Stage.frozen = {'[' * 5000}{']' * 5000}", "limit of 64 levels"),
    "nested scopes": (f"Stage.optimizer = @{'a/' * 1000}adam()", "limit of 64 levels"),
    "a long file": ("# A comment.\n" * 400_000, "limit of 5,000,000 bytes"),
    "a cycle of macros": (macros(3, "[NEXT]", "%M0") + "Stage.frozen = %M0", "refers to itself"),
}
BINDINGS = {
    "BATCH_SIZE=1000000000": "BATCH_SIZE (Stage.batch_size): 1,000,000,000 is above the limit of 2,000,000",
    "Stage.eval_batch_size=1000000000": "limit of 2,000,000",
    "SHARDS=1000000000": "limit of 100,000",
    "WORKERS=1000000000": "limit of 4,096",
    "THREADS=1000000000": "limit of 4,096",
    "Decoder.layers=1000000000": "limit of 2,000",
    "SmallCnn.widths=[8, 1000000000]": "limit of 200,000",
    "Data.scenes=(1000000000, 1, 1)": "limit of 100,000,000",
}
COMMANDS = ("train", "bindings", "sweep", "report", "evaluate")


@pytest.fixture(scope="module")
def messages(tmp_path_factory, unbroken):
    folder = tmp_path_factory.mktemp("limits")
    workdir, commands = f"--workdir={folder / 'new'}", {}
    for name, (text, _) in TEXTS.items():
        run, file = shutil.copytree(unbroken, folder / name), folder / f"{name}.gin"
        file.write_text(text)
        (run / "config.gin").write_text((run / "config.gin").read_text() + text)
        commands |= {
            f"train {name}": [TOY, f"--gin_file={file}", workdir],
            f"bindings {name}": [TOY, *bind(text), workdir],
            f"sweep {name}": ["sweep", TOY, f"--gin_file={file}", "--vary=SEED=[0, 1]", "--list", workdir],
            f"report {name}": ["report", run],
            f"evaluate {name}": ["evaluate", run],
        }
    for name, count, times in (("doubling includes", 30, 2), ("a chain of includes", 2000, 1)):
        commands[name] = [TOY, f"--gin_file={write_includes(folder / name, count, times)}", workdir]
    for binding in BINDINGS:
        commands[binding] = ["--gin_file=experiments/scst.gin", *bind(binding), workdir]
    refusals = capped_refusals(commands)
    assert not (folder / "new").exists()
    return refusals


@pytest.mark.parametrize("name", TEXTS)
def test_every_command_refuses_a_configuration_past_a_limit(name, messages):
    for command in COMMANDS:
        assert TEXTS[name][1] in messages[f"{command} {name}"], command


def test_includes_are_limited(messages):
    assert "limit of 1,000 includes" in messages["doubling includes"]
    assert "limit of 64 levels" in messages["a chain of includes"]


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_size_past_its_limit_is_refused(binding, messages):
    assert BINDINGS[binding] in messages[binding]


@pytest.mark.parametrize("name", ["batch_size", "eval_batch_size", "shards", "workers", "threads"])
def test_fit_has_the_same_limits(name, run, monkeypatch):
    # Nothing is launched, so a missing limit fails the test and can't exhaust the memory.
    monkeypatch.setattr("purestep.fitting.fit.launch", lambda *_: pytest.fail("It was launched."))
    with pytest.raises(UserError, match=rf"{name}\)?: 1,000,000,000 is above the limit"):
        purestep.fit(
            torch.nn.Linear(2, 1), lambda model, batch: model(batch).mean(), purestep.adam(0.1),
            torch.ones(8, 2), workdir=run, steps=1, **{"batch_size": 4, name: 10**9},
        )  # fmt: skip


def test_each_integer_setting_has_a_limit_or_needs_none():
    # These only count steps, seed a generator, or cap or name something, so nothing grows with them.
    harmless = {
        "seed", "split_seed", "keep_checkpoints", "keep_best", "max_steps", "lr_batch_size", "train_last",
        "period", "growth_interval", "patience", "cooldown", "heads", "per_beam", "max_images", "overlap",
        "max_question_length", "max_answer_length", "passage_words", "fragment_words", "answer_count",
        "ceiling", "image_bits", "prefetch_mb", "leave_out",
    }  # fmt: skip
    settings = {
        f"{name}.{parameter.name}"
        for name, part in gin_registry.built_in_parts([gin_registry.CATALOGUE]).items()
        for parameter in inspect.signature(part).parameters.values()
        if re.search(r"\bint\b(?! \| float)", str(parameter.annotation)) and parameter.name not in harmless
    }
    assert settings - {"Vlm.max_length", "Stage.schedule"} == set(size_limits.LIMITS)


def test_the_reference_states_each_limit():
    page = (ROOT / "docs/reference/configuration.md").read_text()
    for setting, limit in size_limits.LIMITS.items():
        name = setting.partition(".")[2]
        name = "width" if "width" in name else name
        assert re.search(rf"^\|.*{name}.*\| {limit:,} \|$", page, re.MULTILINE | re.IGNORECASE), setting


def test_a_large_ordinary_configuration_trains_and_is_read_again(tmp_path, run):
    patterns = [f"maybe:layer{n}.*" for n in range(2000)]
    chain = macros(MAX_DEPTH - 4, "NEXT", last="2")
    (tmp_path / "large.gin").write_text(f"Stage.frozen = {patterns}\n{chain}STEPS = %M0")
    includes = write_includes(tmp_path / "includes", 8, 2)
    cli(TOY, f"--gin_file={includes}", f"--gin_file={tmp_path / 'large.gin'}", f"--workdir={run}")
    cli("evaluate", run)


def test_many_stages_and_large_sizes_build():
    stages = ", ".join(f"@xe/s{n}/Stage()" for n in range(100))
    bindings = [f"xe/s{n}/Stage.name = 's{n}'" for n in range(100)]
    bindings += [f"Experiment.stages = [{stages}]", "BATCH_SIZE = 1048576", "SHARDS = 4096", "THREADS = 512"]
    experiment, _ = build_experiment(gin_syntax.read(["experiments/scst.gin"]).with_bindings(bindings))
    assert len(experiment.stages) == 100


def test_a_part_may_hold_its_namesake():
    gin_syntax.parse("chain.transforms = [@inner/chain()]\ninner/chain.transforms = [@adam()]", "scoped")
    gin_syntax.parse("adamw.inner = @purestep.adamw()", "a user's own adamw")


def test_a_stored_cycle_of_references_is_refused():
    stored = gin_syntax.parse("Experiment.stages = [@Stage()]\nStage.task = @Stage()", "config.gin")
    with pytest.raises(UserError, match="@Stage refers to itself"):
        preview_experiment(stored)
