"""The tables of parameters that evaluations and predictions don't read are true, and are applied."""

import inspect
import sys

import pytest

from purestep.config import gin_registry, gin_syntax
from purestep.config.build import build_experiment
from purestep.config.idle_bindings import (
    ONLY_FOR_SCORES,
    ONLY_FOR_TRAINING,
    STAGE_FIELD_READERS,
    find_idle_bindings,
)
from purestep.config.isolation import Isolation
from tests import shrunken
from tests.support import ROOT, cli

PARTS = gin_registry.built_in_parts([gin_registry.CATALOGUE])


def build(experiment, *bindings):
    return build_experiment(gin_syntax.read([f"experiments/{experiment}.gin"]).with_bindings(bindings))


def test_the_tables_name_real_parameters():
    for name, parameters in [*ONLY_FOR_TRAINING.items(), *ONLY_FOR_SCORES.items()]:
        assert set(parameters) <= inspect.signature(PARTS[name]).parameters.keys(), name
    for field, tasks in STAGE_FIELD_READERS.items():
        assert field in inspect.signature(PARTS["Stage"]).parameters and set(tasks) <= PARTS.keys()


@pytest.mark.parametrize(
    ("stage", "is_prediction", "idle"),
    [
        ("xe", False, {"STEPS", "LOG_EVERY", "regex_match.pattern", "VlmPolicyGradient.rewards"}),
        ("rl", False, {"LOG_EVERY"}),
        ("rl", True, {"STEPS", "LOG_EVERY", "regex_match.pattern", "VlmPolicyGradient.rewards"}),
    ],
)
def test_what_is_idle_depends_on_the_stage_and_on_its_use(stage, is_prediction, idle):
    rewards = "VlmPolicyGradient.rewards=[@regex_match]", "regex_match.pattern='a'"
    experiment, built = build("vlm", "STEPS=9", "LOG_EVERY=3", "SEED=1", *rewards)
    assert set(find_idle_bindings(built, experiment.stage(stage), is_prediction)) == idle


def test_the_length_counts_where_a_reward_may_ask_for_it():
    for rewards, idle in (("[]", ["STEPS"]), ("[@cider_d]", [])):
        experiment, built = build("scst", "STEPS=9", f"Scst.rewards={rewards}")
        assert find_idle_bindings(built, experiment.stage("scst"), is_prediction=False) == idle


_OWN_TASKS = """
from dataclasses import dataclass

from purestep.tasks.catalogue import Captioning


@dataclass(frozen=True)
class Declaring(Captioning):
    weight: float = 1.0

    ONLY_FOR_TRAINING = ("weight",)


@dataclass(frozen=True)
class Inheriting(Declaring):
    pass
"""


@pytest.mark.parametrize(("task", "idle"), [("Declaring", ["Declaring.weight"]), ("Inheriting", [])])
def test_a_users_task_counts_as_reading_all_that_it_does_not_list_itself(task, idle, tmp_path):
    (tmp_path / "own_tasks.py").write_text(_OWN_TASKS)
    (tmp_path / "own.gin").write_text(
        "include 'experiments/scst.gin'\nimport own_tasks\nExperiment.stages = [@xe/Stage()]\n"
        f"xe/Stage.task = @{task}()\n{task}.captioner = @Captioner()\n"
    )
    bindings = ["xe/adamw.learning_rate=0.5", f"{task}.weight=2.0", f"{task}.captions_per_image=2", "STEPS=9"]
    with Isolation([str(tmp_path)]).activate():
        experiment, built = build_experiment(gin_syntax.read([tmp_path / "own.gin"]).with_bindings(bindings))
        names = find_idle_bindings(built, experiment.stage("xe"), is_prediction=False)
    assert names == ["xe/adamw.learning_rate", *idle]


def note_reads(patch):
    """Returns a set that gets the class and the name of each attribute that a task's code reads."""
    reads = set()
    folders = tuple(str(ROOT / "purestep" / name) for name in ("tasks", "models", "data", "inference"))

    def get_attribute(part, name):
        reader = sys._getframe(1)
        is_check = "__post_init__" in (reader.f_code.co_name, reader.f_back.f_code.co_name)
        if reader.f_code.co_filename.startswith(folders) and not is_check:
            reads.add((type(part).__name__, name))
        return object.__getattribute__(part, name)

    for name in ONLY_FOR_TRAINING | ONLY_FOR_SCORES:
        patch.setattr(PARTS[name], "__getattribute__", get_attribute, raising=False)
    return reads


def list_pairs(table):
    return {(part, parameter) for part, parameters in table.items() for parameter in parameters}


_OTHER_FAMILIES = (
    "virtex", "vlm_photos", "clip_lite", "probe", "vlbert", "vlbert_vqa", "spatial", "memes", "vqa",
    "gapped_text", "extractive_qa", "wgan", "dpo", "reasoning",
)  # fmt: skip


@pytest.mark.parametrize(
    "name", ["scst", *(pytest.param(name, marks=pytest.mark.long) for name in _OTHER_FAMILIES)]
)
def test_no_task_reads_what_the_tables_list(name, run, tmp_path, monkeypatch):
    cli(*shrunken.arguments(name, tmp_path), f"--workdir={run}")
    experiment, _ = build_experiment(gin_syntax.read([run / "config.gin"]))
    reads = note_reads(monkeypatch)
    for stage in experiment.stages:
        task = type(stage.task).__name__
        unread = {field for field, readers in STAGE_FIELD_READERS.items() if task not in readers}
        reads.clear()
        cli("evaluate", run, f"--stage={stage.name}")
        assert ("Stage", "task") in reads
        assert reads & (list_pairs(ONLY_FOR_TRAINING) | list_pairs({"Stage": unread})) == set()

        query = dict(stage.task.example_query)
        if not query:
            continue
        (tmp_path / stage.name).mkdir()
        path = shrunken.new_inputs(stage.task, tmp_path, tmp_path / stage.name)
        inputs = [path] if path else []
        texts = query.get("text", [])
        if isinstance(texts, str):
            texts = [texts]
        inputs += [f"--text={text}" for text in texts]
        reads.clear()
        cli("predict", run, *inputs, f"--stage={stage.name}")
        tables = ONLY_FOR_TRAINING, ONLY_FOR_SCORES, {"Stage": STAGE_FIELD_READERS}
        assert reads & set().union(*map(list_pairs, tables)) == set()
