"""The gin names and module paths of the release, which users' files and stored runs contain."""

import importlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from purestep.base.moved import MOVED
from purestep.config import config, gin_registry, gin_syntax
from purestep.config.isolation import Isolation
from purestep.tasks.interface import Setup, Stage

# Each full selector, with its parameters and the `repr` of their defaults. Never write this file again.
RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())
# It is still 0 on a CPU, and the number of workers never changes the bits.
NEW_DEFAULTS = {"purestep.driver.experiment.Experiment": {"workers": "None"}}


def test_all_released_gin_names_keep_their_selectors_parameters_and_defaults():
    gin_registry.register(["purestep.tasks.catalogue"])
    assert len(RELEASED) == 56
    for selector, released in RELEASED.items():
        parameters = inspect.signature(gin_registry.registered[selector]).parameters
        today = [(name, None if x.default is x.empty else repr(x.default)) for name, x in parameters.items()]
        assert today[: len(released)] == list((released | NEW_DEFAULTS.get(selector, {})).items())
        assert None not in dict(today[len(released) :]).values()


def test_a_users_part_keeps_a_name_that_purestep_has_taken_since(tmp_path):
    ours = {part.__name__ for part in gin_registry.parts_of(["purestep.tasks.catalogue"])}
    assert ours - {selector.rpartition(".")[2] for selector in RELEASED} == set(gin_registry.ADDED_NAMES)
    (tmp_path / "own_lora.py").write_text("def Lora(size=1):\n    return size\n")
    bindings = ["import own_lora", "Lora.size=7", "Experiment.keep_best=@Lora()"]
    with Isolation([str(tmp_path)]).active():
        experiment, _ = config.build(gin_syntax.read(["experiments/scst.gin"]).overridden(bindings))
    assert experiment.keep_best == 7


def test_a_gin_file_may_import_released_modules_and_qualify_names_with_them():
    bindings = [
        "import purestep.tasks.vision", "import purestep.tasks.captioning", "import purestep.data.regions",
        "purestep.tasks.vision.Vision.image_size=40", "xe/stage.Stage.steps=7",
        "purestep.tasks.captioning.Captioning.captions_per_image=2",
        "driver.experiment.Experiment.keep_best=2",
    ]  # fmt: skip
    experiment, _ = config.build(gin_syntax.read(["experiments/scst.gin"]).overridden(bindings))
    task = experiment.stages[0].task
    assert (task.captioner.vision.image_size, task.captions_per_image) == (40, 2)
    assert (experiment.stages[0].steps, experiment.keep_best) == (7, 2)


@pytest.mark.parametrize("selector", sorted(RELEASED.keys() - {"constant"}))
def test_python_finds_each_part_at_its_released_path(selector):
    gin_registry.register(["purestep.tasks.catalogue"])
    module, _, name = selector.rpartition(".")
    assert getattr(importlib.import_module(module), name) is gin_registry.registered[selector]


def test_every_moved_module_leads_to_one_that_exists():
    for released, now in MOVED.items():
        target = vars(importlib.import_module(now))
        name = next(name for name in target if not name.startswith("_"))
        assert getattr(importlib.import_module(released), name) is target[name]


def test_a_users_task_may_use_the_released_spellings(monkeypatch):
    @dataclass
    class Mine:
        HARMLESS = ("path",)

    monkeypatch.setitem(gin_registry.registered, "mine.Mine", Mine)
    assert [config.is_mutable_on_resume(f"Mine.{name}") for name in ("path", "size")] == [True, False]
    assert (Setup.visits, Setup.once, Stage.merit) == (
        Setup.sample_examples,
        Setup.memoize,
        Stage.signed_score,
    )
