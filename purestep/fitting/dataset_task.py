"""The task that `fit` makes of a model, a loss and map-style datasets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from purestep.core.adapters import Lora, is_lora
from purestep.core.gradients import CountFn
from purestep.core.shard_loss import LossFn, takes_step
from purestep.core.snapshots import Snapshot
from purestep.core.state import TrainState
from purestep.core.step import TrainStep
from purestep.core.transforms import Transform
from purestep.core.trees import Tree
from purestep.data.order import Order
from purestep.fitting.custom_step import CustomStep, wrap_custom_step
from purestep.fitting.dataset_reader import DatasetReader
from purestep.fitting.overlap import digest_examples
from purestep.fitting.validation import MetricFn, ScoreFn, Validation
from purestep.runtime.process_group import ProcessGroup
from purestep.store.state_templates import take_from_rank_0
from purestep.task import Evaluation, Scores, Task, Training
from purestep.task_setup import Setup


@dataclass(frozen=True, eq=False)
class DatasetTask(Task):
    """The arguments of `fit` as a task. A shard holds the collated "batch", and its indices as "example".

    Attributes:
        module: the user's model.
        loss_fn: the user's loss, or None if there is a `train_step`.
        train_step: a step that the user has written.
        optimizers: an optimizer for each submodule, by its name. It is empty if one trains the whole model.
        counts: gives what the loss's terms divide by.
        dataset: the training examples.
        order: the order in which they are drawn.
        collate_fn: joins a shard's examples.
        validation: the validation examples, or None.
        metric_fn: takes the loss's place in validation.
        score_fn: scores the outputs of `metric_fn` for all examples at once.
        group: the processes that train together.
        snapshots: the module before any job has taken its weights. The last has the adapters too.
    """

    module: nn.Module
    loss_fn: LossFn | None
    train_step: CustomStep | None
    optimizers: Mapping[str, Transform]
    counts: CountFn | None
    dataset: Any
    order: Order
    collate_fn: Callable[[list[Any]], Tree]
    validation: Any
    metric_fn: MetricFn | None
    score_fn: ScoreFn | None
    group: ProcessGroup
    snapshots: list[Snapshot] = field(default_factory=list)

    def model(self, setup: Setup) -> nn.Module:
        if self.snapshots:  # A repair builds a second job, which needs the first weights again.
            self.snapshots[-1].restore()
        else:
            self.snapshots.append(Snapshot(self.module))
        return self.module

    def add_lora_(self, setup: Setup, model: Any, lora: Lora) -> None:
        # The model has adapters already if the user has added them, to load a state of this run.
        if not any(is_lora(name) for name, _ in model.named_parameters()):
            super().add_lora_(setup, model, lora)
            self.snapshots.append(Snapshot(model))

    def examples(self, setup: Setup) -> int:
        return self.order.epoch_size(len(self.dataset), setup.stage.batch_size)

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        if self.validation is None:
            return None
        if split == "train":
            return digest_examples(self.dataset, self.validation)
        if split == "val":
            return digest_examples(self.validation, self.dataset)
        return None

    def default_metric(self, scores: Scores) -> str:
        return next(iter(scores))

    def training(self, setup: Setup, model: nn.Module) -> Training:
        reader = DatasetReader(self.dataset, self.collate_fn)

        def make_first_state() -> TrainState:
            # The host has room for a copy, which keeps the result apart from the user's model.
            state = setup.init_state(model, share_frozen=setup.device.type != "cpu")
            # As with DDP, all start from rank 0's weights, however each has initialised its model.
            return take_from_rank_0(state, self.group)

        def read_shard(step: int, shard: int) -> dict[str, Any]:
            draw = setup.draw(step, shard)
            indices = draw.examples(len(reader), self.order)
            return reader.read_shard(indices, lambda position: int(draw.rng(position).integers(2**62)))

        if self.train_step:
            step = wrap_custom_step(setup, model, self.train_step, self.optimizers)
        else:
            step = self._make_usual_step(setup, model)
        return Training(make_first_state, read_shard, step, seeds_batch=reader.may_draw)

    def _make_usual_step(self, setup: Setup, model: nn.Module) -> TrainStep:
        loss_fn, counts = self.loss_fn, self.counts
        assert loss_fn is not None

        def loss(model: nn.Module, shard: dict[str, Any]) -> Any:
            return loss_fn(model, shard["batch"])

        def loss_with_step(model: nn.Module, shard: dict[str, Any], step: int) -> Any:
            return loss_fn(model, shard["batch"], step=step)

        count_fn = (lambda shard: counts(shard["batch"])) if counts else None
        return setup.make_train_step(model, loss_with_step if takes_step(loss_fn) else loss, count_fn)

    def evaluation(self, setup: Setup, model: nn.Module, split: str) -> Evaluation | None:
        function = self.metric_fn or self.loss_fn
        if split != "val" or self.validation is None or function is None:
            return None
        reader = DatasetReader(self.validation, self.collate_fn)
        return Validation(setup, model, reader, function, bool(self.metric_fn), self.score_fn).as_evaluation()
