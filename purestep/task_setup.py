"""What the driver gives a task: its stage, its data and its assets, and helpers that build its steps.

Import `Setup` from `purestep.tasks.interface`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from purestep.core.checks.findings import StageChecks
from purestep.core.fsdp.elementwise import require_elementwise
from purestep.core.gradients import CountFn
from purestep.core.keys import derive_seed
from purestep.core.run_lengths import Steps
from purestep.core.shard_loss import LossFn
from purestep.core.shards import Reduce, shard_rows
from purestep.core.state import TrainState, init_state
from purestep.core.step import EvalStep, TrainStep, make_eval_step, make_train_step
from purestep.core.transforms import Transform
from purestep.core.trees import Params, Tree
from purestep.data.images.file_watch import FileWatch
from purestep.data.images.image_files import Images
from purestep.data.order import SHUFFLED, Draw, Order, Visit
from purestep.stage import ResolvedStage, Stage, Weights

T = TypeVar("T")


class Assets(Protocol):
    """The constants of a run that must be built, such as a tokenizer."""

    def get(
        self,
        name: str,
        build: Callable[[], bytes],
        with_weights: str = "",
        settings: str = "",
        is_vocabulary: bool = False,
    ) -> bytes:
        """Returns an asset. It is built once, kept in the run folder, and checked against its digest.

        Args:
            name: the name of the asset's file.
            build: makes the asset. Only rank 0 calls it, and only if the run doesn't have the asset yet.
            with_weights: patterns of tensors' names, separated by spaces. The asset goes along to a run that
                starts from such tensors.
            settings: what the asset was made for. Asking for it with other settings is an error.
            is_vocabulary: whether the asset maps tokens or classes to rows of those tensors. If so, the
                tensors aren't loaded from an origin that lacks the asset.
        """

    def text_rules(self, name: str) -> str:
        """Returns the name of the rules that cut text into the words of the vocabulary `name`.

        The rules are part of the model, and go wherever the asset goes. A new vocabulary has "unicode".
        """


@dataclass
class LeftOut:
    """The examples that a stage leaves out. The driver fills this in, once a `Training` has named them.

    Attributes:
        find: returns their indices, for the size of the data set.
    """

    find: Callable[[int], frozenset[int]] | None = None


@dataclass(frozen=True)
class DriverInternals:
    """The driver's own part of a `Setup`. A task reaches it only through the methods of `Setup`.

    Attributes:
        file_watch: the images that each checkpoint checks for changes.
        checks: what the stage's steps check at their first call, and what they have found.
        position_offset: what a fork with another batch size adds to each position in the data, to go on where
            its origin was.
        left_out: the examples that `Stage.leave_out` names.
    """

    file_watch: FileWatch = field(default_factory=FileWatch)
    checks: StageChecks = field(default_factory=StageChecks)
    position_offset: int = 0
    left_out: LeftOut = field(default_factory=LeftOut)


@dataclass(frozen=True)
class Setup:
    """What the driver gives a task. Every process must build its task with the same calls.

    Attributes:
        stage: the stage that the task is part of.
        seed: the experiment's seed.
        shards: the number of parts that each batch is cut into, over all processes.
        data: the path from `--data`, if there is one.
        assets: `assets.get(name, build)` returns bytes that rank 0 builds once and the run folder keeps, such
            as a tokenizer.
        cache_dir: the folder for what can be computed again, such as features.
        device: the device that this process computes on.
        reduce: this process's rank, the number of processes, and the function that adds tensors across them.
        barrier: waits until every process has called it.
        environment: the hardware, the threads and the libraries' versions, for the keys of caches.
        load_weights_: `load_weights_(tensors, weights, rules)` overwrites tensors with another model's, given
            "old->new" rules for that model's names. It is for use while an asset is built.
        new_weights: False if stored weights will replace the model's, so that it needn't load any.
        lazy_weights: True if the process mustn't hold the whole model, so that a task should leave the
            weights in their files if it can.
        memo: the results of `memoize`, which the stages of a run share.
        first_weights: yields the weights of the run's earliest checkpoint, and then those of each run that it
            was forked from.
        source_splits: the splits that `Task.sources` has to cover.
        readings: the plan by which each data set was read, for reading.json.
        internals: the driver's own. Leave it alone.

    The tutorial "Write a new task" shows a whole task that uses one.
    """

    stage: Stage
    seed: int
    shards: int
    data: Path | None
    assets: Assets
    cache_dir: Path
    device: torch.device
    reduce: Reduce
    barrier: Callable[[], None]
    environment: Mapping[str, str]
    load_weights_: Callable[[Params, Weights, Sequence[str]], None]
    new_weights: bool = True
    memo: dict[str, Any] = field(default_factory=dict)
    first_weights: Callable[[], Iterable[Params]] = tuple
    source_splits: Sequence[str] = ("train", "val", "test")
    readings: list[dict[str, Any]] = field(default_factory=list)
    internals: DriverInternals = field(default_factory=DriverInternals)
    lazy_weights: bool = False

    def count_steps(self) -> Steps:
        """Returns the number of steps in the stage, also if its length is given in epochs or examples."""
        stage = self.stage
        if isinstance(stage, ResolvedStage):
            return stage.steps
        # The data of an evaluation may have no training split, so that is read only if it must be.
        epoch = stage.task.examples(self) if "epoch" in str(stage.steps) else None
        return Steps.of(stage.steps, stage.batch_size, epoch, stage.max_steps, self.internals.position_offset)

    def memoize(self, what: object, compute: Callable[[], T]) -> T:
        """Returns the result of `compute`, which is called only once for all the stages of a run.

        Args:
            what: identifies the result by its `repr`.
            compute: makes the result, such as a data set.
        """
        name = repr(what)
        if name not in self.memo:
            self.memo[name] = compute()
        return self.memo[name]

    def record_plan(self, plan: dict[str, Any] | None) -> None:
        """Notes the `plan` by which a data set was read, if it has one, for the run's reading.json."""
        if plan and plan not in self.readings:
            self.readings.append(plan)

    def watch_images(self, images: Images, digests: Sequence[str]) -> None:
        """Makes each checkpoint check that the files of `images` still have these `digests`."""
        self.internals.file_watch.add(images, digests)

    def sample_examples(
        self,
        step: int,
        shard: int,
        size: int,
        stream: str = "",
        batch_size: int | None = None,
        order: Order = SHUFFLED,
    ) -> list[Visit]:
        """Returns the examples of one shard. Each has its index as `example`, and a NumPy generator `rng`.

        Args:
            step: the step, counted from 0, as `Training.batch` gets it.
            shard: the shard, as `Training.batch` gets it.
            size: the number of examples in the data set.
            stream: a name for the data set, if a step reads several. Each cycles through its own epochs.
            batch_size: that data set's own batch size over all shards, if not the stage's.
            order: how the examples are ordered. Make it once, and not for each call.
        """
        return self.draw(step, shard, stream, batch_size).visits(size, order)

    def draw(self, step: int, shard: int, stream: str = "", batch_size: int | None = None) -> Draw:
        """Returns one shard's positions in the data, for a task that needs no generator for each example.

        Args:
            step: the step, counted from 0, as `Training.batch` gets it.
            shard: the shard, as `Training.batch` gets it.
            stream: a name for the data set, if a step reads several.
            batch_size: that data set's own batch size over all shards, if not the stage's.
        """
        if batch_size:
            first = step * batch_size
        else:
            batch_size = self.stage.batch_size
            first = step * batch_size + self.internals.position_offset
        last_shard = shard + 1 if self.internals.checks.joins_shards else shard
        start = first + shard_rows(batch_size, shard, self.shards).start
        stop = first + shard_rows(batch_size, last_shard, self.shards).stop
        names = [self.stage.name, stream] if stream else [self.stage.name]
        find_left_out = None if stream else self.internals.left_out.find
        return Draw(derive_seed(self.seed, *names), range(start, stop), first, batch_size, find_left_out)

    def init_state(
        self, model: nn.Module, optimizer: Transform | None = None, share_frozen: bool = True
    ) -> TrainState:
        """Calls `purestep.init_state` with the stage's seed, frozen weights, loss scaler and optimizer.

        Args:
            model: the module that `Task.model` has made.
            optimizer: another optimizer than the stage's.
            share_frozen: whether the state's frozen weights are the model's own tensors, so that the device
                holds them once.
        """
        stage = self.stage
        optimizer = optimizer or stage.optimizer
        state = init_state(
            model,
            optimizer,
            seed=derive_seed(self.seed, stage.name),
            frozen=stage.frozen,
            train_last=stage.train_last,
            # An adapter's file holds no statistics, so those of its base must stay as they are.
            freeze_untrained_statistics=stage.lora is not None,
            scaler=stage.scaler,
            share_frozen=share_frozen,
        )
        if stage.fsdp:  # One process could take any optimizer, but then its run couldn't go on with more.
            require_elementwise(optimizer, state.params)
        return state

    def make_train_step(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        counts: CountFn | None = None,
        optimizer: Transform | None = None,
        loss_per_shard: bool = False,
    ) -> TrainStep:
        """Calls `purestep.make_train_step` with the stage's settings, and the run's shards and processes.

        Args:
            model: the module that `Task.model` has made.
            loss_fn: `loss_fn(model, batch)` returns the loss of one shard.
            counts: returns the count of each term of the loss for one shard, without running the model.
            optimizer: another optimizer than the stage's.
            loss_per_shard: accepts a loss whose value depends on how the batch is cut into shards.
        """
        stage = self.stage
        checks = self.internals.checks
        return make_train_step(
            model,
            loss_fn,
            optimizer or stage.optimizer,
            schedule=stage.whole_schedule(),
            total_steps=stage.steps,
            precision=stage.precision,
            compile=stage.compile,
            recompute=stage.recompute,
            layer_statistics=stage.layer_statistics,
            cuda_graphs=stage.cuda_graphs,
            backward="autograd" if stage.fsdp else stage.backward or checks.findings.backward,
            shards=self.shards,
            counts=counts,
            reduce=self.reduce,
            halt_on_nonfinite=stage.on_nonfinite == "stop",
            skip_nonfinite=True,
            loss_per_shard=loss_per_shard or stage.loss_per_shard,
            buffer_rules=stage.buffer_rules,
            checks=checks.for_next_step(),
        )

    def make_eval_step(self, model: nn.Module, function: Callable[[Any, Tree], Tree]) -> EvalStep:
        """Calls `purestep.make_eval_step` with the stage's precision.

        Args:
            model: the module that `Task.model` has made.
            function: `function(model, batch)` returns the outputs that `Evaluation.records` gets.
        """
        return make_eval_step(model, function, precision=self.stage.precision)


def replace_checks(setup: Setup, checks: StageChecks) -> Setup:
    """Returns a copy of `setup` whose train steps use these `checks` in place of the stage's."""
    return replace(setup, internals=replace(setup.internals, checks=checks))
