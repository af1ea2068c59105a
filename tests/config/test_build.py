import pytest

from purestep.config import gin_syntax
from purestep.config.build import build_experiment
from purestep.config.isolation import Isolation
from tests.commands import bind
from tests.support import TOY, refused


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("STEP=6", "Did you mean STEPS?"),
        ("STEPS=%LENGTH", "the macro LENGTH has no value"),
        ("STEPS=%STEPS", "refers to itself"),
        ("STEPS=1.5", "must be an integer number of steps"),
        ("STEPS=0", "STEPS (Stage.steps) must be an integer number of steps above 0"),
        ("EVAL_EVERY=0", "EVAL_EVERY must be"),
        ("Decoder.layer=3", "Did you mean layers?"),
        ("Decodr.layers=3", "Did you mean Decoder?"),
        ("Decoder.pre_norm='no'", "must be True or False"),
        ("Decoder.pre_norm=true", "invalid gin"),
        ("Decoder.heads=(", "invalid gin"),
        ("Decoder.heads=7", "must divide"),
        ("sgd.momentum=0.5", "doesn't use sgd"),
        ("sct/adamw.learning_rate=0.1", "Its scopes: scst, xe"),
        ("adamw.learning_rate=0.1", "override it: scst/adamw.learning_rate, xe/adamw.learning_rate"),
        ("Vision.backbone=@Timm()", "name"),
        ("import no_such_module", "imports no_such_module"),
        ("Stage.schedule=@cosine", "with the brackets"),
        ("scst/Stage.start_from='xe'", "starts from xe, which doesn't exist"),
        ("SHARDS=64", "too few examples"),
        ("Experiment.stages=[@scst/Stage()]", "bind Weights.path"),
    ],
)
def test_a_mistaken_binding_is_named_before_anything_is_written(binding, message, run):
    error = refused("--gin_file=experiments/scst.gin", *bind(binding), f"--workdir={run}")
    assert message in error
    assert not run.exists()


def test_missing_files_are_named(run):
    assert "Did you mean experiments/scst.gin" in refused("--gin_file=experiments/sct.gin")
    assert "nowhere doesn't exist" in refused(TOY, "--data=nowhere", f"--workdir={run}")
    assert "give --data" in refused("--gin_file=experiments/scst_photos.gin", f"--workdir={run}")
    assert "doesn't exist" in refused(f"--workdir={run}")


def test_a_pattern_that_matches_nothing_is_refused(run):
    assert "'head.*' matches no parameter" in refused(
        TOY, *bind("Stage.frozen=['head.*']"), f"--workdir={run}"
    )


def test_includes_are_relative_and_the_flat_file_builds_the_same(tmp_path):
    (tmp_path / "part.gin").write_bytes(
        "include 'experiments/scst.gin'\r\nsgd.learning_rate = 0.5\r\nsgd.momentum = 0.9".encode("utf-8-sig")
    )
    (tmp_path / "own.gin").write_text("include 'part.gin'\nStage.optimizer = @sgd()\nSTEPS = 7\n")
    experiment, used = build_experiment(gin_syntax.read([tmp_path / "own.gin"]))
    again, _ = build_experiment(gin_syntax.parse(used.text(), "config.gin"))
    assert [(stage.steps, stage.optimizer.learning_rates) for stage in again.stages] == [(7, {"*": 0.5})] * 2
    assert again.stages[1].task == experiment.stages[1].task
    assert "adamw" not in used.text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'own.gin'", "includes itself"),
        ("include 'experiments/scst.gin'\nBATCHSIZE = 4", "own.gin, line 2: BATCHSIZE has no effect"),
        ("STEPS = 4", "binds no Experiment.stages"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message, tmp_path, run):
    (tmp_path / "own.gin").write_text(text)
    assert message in refused(f"--gin_file={tmp_path / 'own.gin'}", f"--workdir={run}", *bind("SEED=1"))


def test_a_built_in_part_is_named_without_its_file():
    bindings = ["purestep.Vision.image_size=40", "Stage.schedule=@constant()", "purestep.constant.warmup=2"]
    experiment, _ = build_experiment(gin_syntax.read(["experiments/scst.gin"]).with_bindings(bindings))
    assert experiment.stages[0].task.captioner.vision.image_size == 40
    assert experiment.stages[0].schedule(0, 10) < experiment.stages[0].schedule(5, 10) == 1


@pytest.mark.parametrize("name", ["Lora", "sgd"])
def test_a_users_own_name_wins(name, tmp_path):
    (tmp_path / "namesake.py").write_text(f"def {name}(size=1):\n    return size\n")
    bindings = ["import namesake", f"{name}.size=7", f"Experiment.keep_best=@{name}()"]
    with Isolation([str(tmp_path)]).activate():
        experiment, _ = build_experiment(gin_syntax.read(["experiments/scst.gin"]).with_bindings(bindings))
    assert experiment.keep_best == 7
