"""Several updates from one round of samples, and the replacement of groups without signal."""

import signal
import statistics

import pytest
import torch

import purestep
from tests import shrunken
from tests.commands import bind, log_lines, results
from tests.conversations import write_rows
from tests.support import assert_same_run, cli, finish, first_job, refused, sharded_batch, spawn
from tests.tasks.generative import rewards


def flags(folder, *bindings):
    usual = [flag for flag in shrunken.arguments("reasoning", folder) if "regex_match" not in flag]
    own = ["import tests.tasks.generative.rewards", "VlmPolicyGradient.rewards=[@easy_or_hard]"]
    own += ["VlmPolicyGradient.reward_weights=[]", "VlmPolicyGradient.temperature=3.0", "LOG_EVERY=1"]
    return [*usual, *bind(*own, "CHECKPOINT_EVERY=1", "Experiment.keep_checkpoints=9", *bindings)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    cli(*flags(folder, "adamw.learning_rate=0.01"), f"--workdir={folder / 'run'}")
    return folder / "run"


def test_a_run_that_is_killed_between_updates_goes_on_from_its_stored_samples(trained, run, tmp_path):
    usual = [*flags(tmp_path, "adamw.learning_rate=0.01"), f"--workdir={run}"]
    assert finish(spawn(*usual, *bind("Stage.callback=@die_at_step_5"))).status == -signal.SIGKILL
    assert max(int(path.name) for path in (run / "checkpoints/rl").glob("[0-9]")) in (3, 4)
    cli(*usual)
    assert_same_run(run, trained)

    first, second = (purestep.past_step(trained, step) for step in (4, 5))
    first_samples = first.samples
    rewards.calls.clear()
    assert second.samples == first_samples and not rewards.calls
    lines = log_lines(trained)[1:]
    assert ["sampler_gap" in line for line in lines] == [True, False, False] * 2
    assert lines[3]["clipped"] == 0 < lines[5]["clipped"]


def test_a_fork_keeps_the_round_only_if_that_still_fits(trained, tmp_path):
    def fork(name, *bindings):
        cli(f"--from={trained}", "--step=4", f"--workdir={tmp_path / name}", *bind(*bindings))
        return next(line for line in log_lines(tmp_path / name) if line["step"] == 5)

    assert "sampler_gap" not in fork("same")
    assert results(tmp_path / "same")["rl"]["state_digest"] == results(trained)["rl"]["state_digest"]
    assert "sampler_gap" in fork("more", "VlmPolicyGradient.samples=4")
    assert "sampler_gap" in fork("cooler", "VlmPolicyGradient.temperature=2.0")
    assert "sampler_gap" in fork("doubled", "VlmPolicyGradient.reward_weights=[2]")
    assert "sampler_gap" in fork("reworded", "Vlm.prompt='{question}'")


def test_an_epoch_has_a_round_for_each_batch(run, tmp_path):
    job, _ = first_job(flags(tmp_path, "STEPS='1 epoch'", "BATCH_SIZE=2", "Data.scenes=(4, 1, 1)"), run)
    size = len(job.stage.task.vlm.get_training_examples(job.run.setup(job.stage)))
    shards = [shard for step in range(job.stage.steps) for shard in sharded_batch(job, step).shards]
    uses = torch.cat([shard["example"][::2] for shard in shards]).bincount()
    assert len(uses) == size and uses.min() == 3


def test_dapo_replaces_groups_without_signal_and_logs_the_first_ones(run, tmp_path):
    bindings = ["VlmPolicyGradient.replacements=None", "VlmPolicyGradient.updates=1", "BATCH_SIZE=12"]
    job, state = first_job(flags(tmp_path, *bindings, "SHARDS=1"), run)
    batch = sharded_batch(job, 0)
    rewards.calls.clear()
    _, metrics = job.training.train_step(state, batch)

    offered = [example["columns"]["question"] for example in batch.shards[0]["for_rewards"]]
    by_place = [offered[row : row + 4] for row in range(0, 48, 4)]
    tries = [next((n for n, text in enumerate(texts) if "what shape" in text), 3) for texts in by_place]
    kept = [texts[n] for texts, n in zip(by_place, tries, strict=True)]
    assert len(set(tries)) > 2
    assert all(group["prompt"].startswith(text) for group, text in zip(metrics["samples"], kept, strict=True))
    assert sum(len(call["questions"]) for call in rewards.calls) == 3 * sum(n + 1 for n in tries)
    assert metrics["replaced"].total == sum(n > 0 for n in tries)
    assert metrics["no_signal"].total == sum("what shape" not in text for text in kept)

    first_rewards = [
        [sample["reward"] if n == 0 else 0.5 for sample in group["completions"]]
        for group, n in zip(metrics["samples"], tries, strict=True)
    ]
    assert metrics["reward"].value() == pytest.approx(statistics.mean(map(statistics.mean, first_rewards)))
    spread = statistics.mean(map(statistics.stdev, first_rewards))
    assert metrics["reward_spread"].value() == pytest.approx(spread)


def test_the_captioner_takes_several_updates_and_replacements_too(run, tmp_path):
    bindings = ["Scst.estimator='dapo'", "Scst.updates=2", "Scst.samples=10", "LOG_EVERY=1"]
    cli(*shrunken.arguments("scst", tmp_path), *bind(*bindings), f"--workdir={run}")
    lines = [line for line in log_lines(run) if "replaced" in line]
    assert lines[0]["reward"] == lines[1]["reward"] and any(line["replaced"] for line in lines)
    assert cli("replay", run, "--step=4", "--json").json["identical"]

    # With the same weights nothing may be clipped, whatever the encoder's dropout and BatchNorm are.
    bindings += ["Scst.clip_low=1e-4", "Scst.clip_high=1e-4", "Decoder.feature_dropout=0.5"]
    bindings += ["Experiment.stages=[@scst/Stage()]", "scst/Stage.start_from=None"]
    job, state = first_job([*shrunken.arguments("scst", tmp_path), *bind(*bindings)], tmp_path / "noisy")
    after, _ = job.training.train_step(state, sharded_batch(job, 0))
    _, metrics = job.training.train_step(after.replace(params=state.params), sharded_batch(job, 1))
    assert metrics["grad_norm"] > 0 and metrics["clipped"].total == 0


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["estimator='scst'"], "needs a ratio to clip"),
        (["top_p=0.9", "top_k=None"], "Limit their number with VlmPolicyGradient.top_k"),
        (["top_k=0"], "Unless it is None"),
        (["clip_low=-0.1"], "can't be negative"),
    ],
)
def test_settings_that_cannot_work_are_refused(bindings, message, run, tmp_path):
    settings = (f"VlmPolicyGradient.{binding}" for binding in bindings)
    assert message in refused(*flags(tmp_path, *settings), f"--workdir={run}")


def test_a_verifiable_reward_without_answers_is_refused(run, tmp_path):
    data = write_rows(tmp_path, [{"prompt": f"{n} + 1?", "solution": f"{n + 1}"} for n in range(20)])
    error = refused("--gin_file=experiments/reasoning.gin", f"--data={data}", f"--workdir={run}")
    assert "final_answer compares with the references" in error and "--columns=answer=solution" in error
