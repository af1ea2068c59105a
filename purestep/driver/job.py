"""A stage built into a model, a step and its batches, and the states that it starts from."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from purestep.base.errors import require, some
from purestep.core.keys import fold_in, key, seeded
from purestep.core.lengths import Steps, completes, is_due
from purestep.core.memory import explaining_lack_of_memory, replace_memory_
from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import Params, named_leaves
from purestep.driver.batches import Batch, build_probes, training_batches
from purestep.driver.controls import controlled
from purestep.driver.evaluation import Evaluated
from purestep.driver.held_out import build_evaluation
from purestep.driver.run import FEWER_WEIGHTS, Run
from purestep.store.checkpoint_format import Manifest
from purestep.store.checkpoints import Loaded
from purestep.store.restoring import restore_into_
from purestep.tasks.interface import Evaluation, Scores, Stage, Training

_STEPS_PER_EVALUATION, _FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 25, 4, 20
_SMALLER_STEPS = (
    "Raise SHARDS or lower BATCH_SIZE (for fit, shards and batch_size), so that fewer examples are held at "
    "once. Stage.recompute and Stage.precision='bf16' save memory too. But each doubling of a process's "
    "shards holds one more gradient, so if the trained weights take most of it, lower SHARDS or train fewer."
)


@dataclass(frozen=True)
class Job:
    """One stage, ready to step. Its length is in steps by now."""

    stage: Stage
    model: nn.Module
    training: Training
    validation: Evaluation | None
    batches: Callable[[range], Iterator[Batch]]  # this process's shards for steps that count from 1
    evaluate: Callable[..., Evaluated]  # `Run.evaluate` for this stage

    def validates_at(self, step: int) -> bool:
        return self.validation is not None and is_due(step, self.stage.eval_every, self.stage.steps)

    def take_step(self, state: TrainState, batch: Batch, donate: bool) -> tuple[TrainState, Metrics]:
        """Returns the next state and the metrics. With `donate`, it may overwrite `state`."""
        train_step = self.training.train_step
        if donate:
            train_step = getattr(train_step, "donating", train_step)
        with explaining_lack_of_memory(f"a step of stage {self.stage.name}", _SMALLER_STEPS):
            return train_step(state, batch.shards)

    def feed_back(self, state: TrainState, scores: Scores) -> TrainState:
        """Returns the state after its validation. One that only ends the stage leaves it as it is.

        So the last state is also that of a longer run, and training can go on from it.
        """
        stage, after_eval = self.stage, self.training.after_eval
        is_regular = completes(int(state.step), stage.eval_every, stage.steps)
        return after_eval(state, scores) if after_eval and is_regular else state


def build_job(run: Run, stage: Stage) -> Job:
    stage = with_lengths_in_steps(run, stage)
    setup, model = run.setup(stage), run.model(stage)
    if stage.adapters:
        stage.adapters.require_called(model)
    training = controlled(stage.task.training(setup, model), stage)
    validation = build_evaluation(run, stage, model, "val") if stage.validates() else None
    require(
        validation or not (stage.plateau or stage.early_stopping),
        f"Stage {stage.name} has no validation data for its Plateau or EarlyStopping to follow.",
    )
    rng = fold_in(key(run.experiment.seed), "batch", stage.name)
    batches = partial(
        training_batches,
        run.prefetcher(),
        training.batch,
        rng if training.seeds_batch else None,
        run.local_shards(),
    )
    setup.checks.probes = partial(
        build_probes, setup.checks, training.batch, rng, stage.batch_size, run.info.shards, run.group.device
    )
    return Job(stage, model, training, validation, batches, partial(run.evaluate, stage))


def with_lengths_in_steps(run: Run, stage: Stage) -> Stage:
    """Returns the stage with its length in steps, and with an interval for its evaluations if it has none."""
    epoch = stage.task.examples(run.setup(stage))
    steps = Steps.of(
        stage.steps, stage.batch_size, epoch, stage.max_steps, run.info.position_offset(stage.name)
    )
    if stage.eval_every is not None:
        return replace(stage, steps=steps)
    # A control counts from one evaluation to the next, so with epochs a longer run has the same beginning.
    has_epochs = epoch and steps * stage.batch_size >= _FEWEST_EVALUATIONS * epoch
    if (stage.plateau or stage.early_stopping) and has_epochs:
        return replace(stage, steps=steps, eval_every="1 epoch")
    evaluations = min(max(steps // _STEPS_PER_EVALUATION, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
    return replace(stage, steps=steps, eval_every=1 / evaluations)


def initial_state(run: Run, job: Job, load_weights_: Callable[[Params], None] | None = None) -> TrainState:
    """Moves the model's weights into the state at step 0, so call it once for each job.

    `load_weights_` overwrites them first, since `init` may copy them, as Lookahead does.
    """
    with explaining_lack_of_memory(f"the weights and the optimizer of stage {job.stage.name}", FEWER_WEIGHTS):
        if load_weights_:
            tensors = _list_weights(job.model)
            for tensor in tensors.values():  # Their memory may be a user's, or mapped from a file.
                replace_memory_(tensor, tensor.detach().cpu().contiguous())
            load_weights_({name: tensor.detach() for name, tensor in tensors.items()})
        with seeded(fold_in(key(run.experiment.seed), "state", job.stage.name), run.group.device):
            state = job.training.init()
    odd = [name for name, leaf in named_leaves(state).items() if not isinstance(leaf, Tensor)]
    require(not odd, f"Every leaf of a TrainState must be a tensor, unlike {some(odd)}.")
    params = _list_weights(job.model)
    copied = [x for x in params.keys() & state.params if params[x].data_ptr() != state.params[x].data_ptr()]
    _release_weights_(job.model, set(copied))
    share_weights_(job.model, state.frozen)
    return state


def restore_state_(
    run: Run, job: Job, template: TrainState, leaves: Params | None, source: str
) -> TrainState:
    """Returns the state with the `leaves` that rank 0 has read, in the memory of `template`.

    Args:
        source: what an error calls the leaves, such as "The checkpoint of step 3".
    """
    _release_weights_(job.model, template.frozen)  # Or the model would keep those that are replaced.
    try:
        return restore_into_(template, leaves, run.group, source)
    finally:
        share_weights_(job.model, template.frozen)


def restore_checkpoint_(
    run: Run, job: Job, template: TrainState, loaded: Loaded | None
) -> tuple[TrainState, Manifest]:
    """Returns the checkpoint that rank 0 has `loaded`, on every process, in the memory of `template`."""
    manifest = run.group.from_rank_0(lambda: loaded and loaded[1])
    assert manifest is not None
    source = f"The checkpoint of step {manifest.step}"
    return restore_state_(run, job, template, loaded[0] if loaded else None, source), manifest


def share_weights_(model: nn.Module, weights: Params) -> None:
    """Gives those of the model's tensors that are in `weights` their memory, so that it isn't held twice."""
    for name, tensor in _list_weights(model).items():
        if name in weights:
            tensor.data = weights[name]


def _release_weights_(model: nn.Module, names: Collection[str]) -> None:
    """The state has these parameters. With NaN in their place, reading them outside a step fails loudly."""
    for name, param in model.named_parameters():
        if name in names and param.is_floating_point():
            param.data = param.new_full((), math.nan).expand(param.shape)


def _list_weights(model: nn.Module) -> Params:
    return dict([*model.named_parameters(), *model.named_buffers()])
