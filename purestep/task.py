"""What a task is: a model, how to train it, and how to score it.

Import these names from `purestep.tasks.interface`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import nn

from purestep.core.adapters import Lora
from purestep.core.state import TrainState
from purestep.core.step import EvalStep, StepFn
from purestep.core.trees import Params, Tree
from purestep.data.images.file_search import IMAGE_SUFFIXES
from purestep.data.images.image_checks import find_readable_files
from purestep.utils.errors import UserError

if TYPE_CHECKING:  # A setup holds a stage, and a stage holds a task.
    from purestep.task_setup import Setup

Record = dict[str, Any]
Scores = dict[str, float]
# For each example's name, a digest of each of its parts, such as {"train/1.jpg": {"image": "9f..."}}.
Sources = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Training:
    """The functions with which the driver trains a task's model.

    Attributes:
        init: returns the state at step 0.
        batch: `batch(step, shard)` returns one shard of the input of the step that starts from
            `state.step == step`. If it is a dictionary with "example", int64 [B], the run records these
            indices.
        train_step: `train_step(state, batch)` returns the next state and the step's metrics.
        example_name: turns an example's index into its name in `Task.sources`.
        after_eval: `after_eval(state, scores)` returns the state with validation scores fed back into it.
        samples: `samples(state, batch)` gives `past_step` the texts that a step draws, if the step's metrics
            don't hold them.
        show_example: gives `--dry_run` an example as the model gets it.
        seeds_batch: whether the global generators are seeded for each call of `batch`. False saves a little
            time if `batch` draws from none of them.
        check_first_state: raises a `UserError` if the stage mustn't start from this state. It gets the state
            of step 0, with the weights of `Stage.start_from` loaded.
        shares: `shares(state, batch)` splits a step's gradient, for a step that isn't one from
            `Setup.make_train_step`. Each record has the index of its "example", a "share" and a "norm".

    Example:
        >>> import torch
        >>> import purestep as ps
        >>> from purestep.tasks.interface import Training
        >>> model, optimizer = torch.nn.Linear(2, 1), ps.adam(0.1)
        >>> training = Training(
        ...     init=lambda: ps.init_state(model, optimizer),
        ...     batch=lambda step, shard: torch.ones(4, 2),
        ...     train_step=ps.make_train_step(model, lambda model, x: model(x).square().mean(), optimizer),
        ... )
        >>> state, metrics = training.train_step(training.init(), training.batch(0, 0))
        >>> int(state.step)
        1
    """

    init: Callable[[], TrainState]
    batch: Callable[[int, int], Tree]
    train_step: StepFn
    example_name: Callable[[int], str] = str
    after_eval: Callable[[TrainState, Scores], TrainState] | None = None
    samples: Callable[[TrainState, Tree], list[Record]] | None = None
    show_example: Callable[[], str] | None = None
    seeds_batch: bool = True
    check_first_state: Callable[[TrainState], None] | None = None
    shares: Callable[[TrainState, Tree], list[Record]] | None = None


class Sample(NamedTuple):
    """One example with the model's answer, as people read it.

    Attributes:
        text: what the model says.
        pixels: the example's image, uint8 [height, width, 3].
        references: what the model should say.
        prompt: what the model was asked.

    Example:
        >>> from purestep.tasks.interface import Sample
        >>> Sample("a cat", references=["a dog"]).line()
        'a cat  (a reference: a dog)'
    """

    text: str
    pixels: np.ndarray | None = None
    references: Sequence[str] = ()
    prompt: str = ""

    def line(self) -> str:
        """Returns the sample as one line of text."""
        parts = [self.prompt, self.text]
        if self.references:
            parts.append(f"(a reference: {self.references[0]})")
        return "  ".join(part for part in parts if part)


@dataclass(frozen=True)
class Evaluation:
    """The functions with which the driver scores a split, or predicts for new inputs.

    The driver cuts `range(size)` into fixed chunks, and calls `batch`, `eval_step` and `records` for each
    chunk. Then it calls `score` once.

    Attributes:
        size: the number of examples.
        batch: `batch(indices)` returns the input for these examples.
        eval_step: `eval_step(state, batch)` returns the model's outputs.
        records: `records(indices, outputs)` returns one JSON object for each example. The records are written
            as the predictions, without the keys that start with "_".
        score: turns all the records, in order, into scores by name.
        sample: `sample(index, record)` shows one record to people.
        example_scores: returns a score's name, and each record's own value of that score.
        figure: draws a picture from all the records, uint8 [height, width, 3].
        file_format: the format of the predictions, "json" or "csv".
        usual_scores: like `example_scores`. Where that gives a reward, this gives the score by which a report
            compares the stage with other stages.
        check: `check(state, records)` raises unless an assumption about the chunks holds, on which the scores
            rest. It is called before `score`, and after a stage's first step without any records.
        scored: the indices of the examples whose records `score` gets, or None for all. The driver sets it if
            a parent of the run has trained on the others.
        intervals: turns the records that `score` gets into a 95% interval, [low, high], for some scores.

    Example:
        >>> import torch
        >>> import purestep as ps
        >>> from purestep.tasks.interface import Evaluation
        >>> model, inputs = torch.nn.Linear(2, 1), torch.ones(10, 2)
        >>> evaluation = Evaluation(
        ...     size=len(inputs),
        ...     batch=lambda indices: inputs[indices],
        ...     eval_step=ps.make_eval_step(model, lambda model, x: model(x)[:, 0]),
        ...     records=lambda indices, outputs: [{"y": y} for y in outputs.tolist()],
        ...     score=lambda records: {"loss": sum(record["y"] ** 2 for record in records) / len(records)},
        ... )
        >>> evaluation.scored_examples()
        range(0, 10)
    """

    size: int
    batch: Callable[[range], Tree]
    eval_step: EvalStep
    records: Callable[[range, Tree], list[Record]]
    score: Callable[[list[Record]], Scores] = lambda records: {}
    sample: Callable[[int, Record], Sample] | None = None
    example_scores: Callable[[list[Record]], tuple[str, Sequence[float]]] | None = None
    figure: Callable[[list[Record]], np.ndarray] | None = None
    file_format: str = "json"
    usual_scores: Callable[[list[Record]], tuple[str, Sequence[float]]] | None = None
    check: Callable[[TrainState, list[Record]], None] | None = None
    scored: Sequence[int] | None = None
    intervals: Callable[[list[Record]], dict[str, list[float]]] | None = None

    def scored_examples(self) -> Sequence[int]:
        """Returns the indices of the examples that count in the scores."""
        return range(self.size) if self.scored is None else self.scored


class Query(NamedTuple):
    """The new inputs that `predict` is given.

    Attributes:
        paths: files or folders.
        texts: texts that go with them, such as a question.
        count: the number of samples to draw.
        root: where the files lie that go with the inputs. By default they lie beside the first path.
    """

    paths: Sequence[Path]
    texts: Sequence[str] = ()
    count: int | None = None  # type: ignore[assignment]  # hides tuple.count
    root: Path | None = None


class ExportFormat(Protocol):
    """Another library's layout for the weights of an export, in place of one `model.safetensors`."""

    def write(self, weights: Params, folder: Path, destination: Path, merge: bool) -> str:
        """Writes the weights, and returns Markdown that says how to load them.

        Args:
            weights: every tensor of the model, by name.
            folder: a temporary folder to fill.
            destination: where that folder moves afterwards.
            merge: whether adapters are added into the weights of their base.
        """

    def read(self, folder: Path) -> Params:
        """Reads every tensor of the model from `folder`."""


class Task(ABC):
    """A training objective. Make it a frozen dataclass, and a gin file can set its fields.

    A task needs the methods `model` and `training`. The other methods and the class attributes are optional.

    Attributes:
        metric: the name of the validation score that picks the best checkpoint.
        maximize: whether more of that score is better.
        layouts: "old->new" rules that give other projects' weights the names of this task's model.
        example_query: arguments of `predict`, for a model card.
        starts_pretrained: whether the first weights are scored too, as the untuned model.
        predicts_for_text_alone: whether a `Query` may have no path.
        scores_batches: whether the task's `Evaluation` also works on any range of the examples.
        follows_scoring: whether the task's `Evaluation` writes texts as `Stage.scoring` says.

    Example:
        >>> from dataclasses import dataclass
        >>> import torch
        >>> from purestep.tasks.interface import Task, Training
        >>> inputs = torch.randn(100, 3)
        >>> @dataclass(frozen=True)
        ... class PredictSum(Task):
        ...     def model(self, setup):
        ...         return torch.nn.Linear(3, 1)
        ...
        ...     def training(self, setup, model):
        ...         def batch(step, shard):
        ...             return inputs[[visit.example for visit in setup.sample_examples(step, shard, 100)]]
        ...
        ...         def loss(model, x):
        ...             return (model(x)[:, 0] - x.sum(1)).square().mean()
        ...
        ...         train_step = setup.make_train_step(model, loss)
        ...         return Training(lambda: setup.init_state(model), batch, train_step)
        >>> PredictSum().metric
        'loss'
    """

    metric = "loss"
    maximize = False
    layouts: ClassVar[Sequence[str]] = ()
    example_query: ClassVar[Sequence[tuple[str, object]]] = ()
    starts_pretrained: ClassVar[bool] = False
    predicts_for_text_alone: ClassVar[bool] = False
    scores_batches: ClassVar[bool] = False
    follows_scoring: ClassVar[bool] = False

    @abstractmethod
    def model(self, setup: "Setup") -> nn.Module:
        """Returns a new model. The driver seeds torch beforehand, and moves the model to the device.

        Args:
            setup: what the driver gives the task. What the model needs to know of the data must come through
                `setup.assets`, since predictions run without the data. An export holds the assets that this
                method asks for.
        """

    @abstractmethod
    def training(self, setup: "Setup", model: Any) -> Training:
        """Returns the functions that give the first state, the batches and the step.

        Args:
            setup: what the driver gives the task. Here `setup.stage.steps` is always a number of steps.
            model: the module that the method `model` has made.
        """

    def outline_model(self) -> nn.Module | None:
        """Returns the model on `meta`, if that needs no data. An estimate of the memory then reads none."""
        return None

    def keeps_reference(self) -> bool:
        """Returns whether the state holds a copy of the first weights, for an estimate of the memory."""
        return False

    def add_lora_(self, setup: "Setup", model: Any, lora: Lora) -> None:
        """Adds the stage's LoRA layers to the model, in place.

        Args:
            setup: what the driver gives the task.
            model: the module that the method `model` has made.
            lora: the stage's settings for LoRA.
        """
        lora.add_to(model)
        # The scale is no tensor, so weights that were trained with another would load without a word.
        scale = f"Lora.alpha / Lora.rank = {lora.alpha / lora.rank}"
        setup.assets.get("lora_scale.txt", scale.encode, "*.lora_B.*", settings=scale)

    def evaluation(self, setup: "Setup", model: Any, split: str) -> Evaluation | None:
        """Returns how to score a split, or None if the data has no such split.

        Args:
            setup: what the driver gives the task.
            model: the module that the method `model` has made.
            split: "train", "val", "test" or "all".
        """
        return None

    def prediction(self, setup: "Setup", model: Any, query: Query) -> Evaluation:
        """Returns what `purestep predict` runs on new inputs. Its records are the predictions.

        Args:
            setup: what the driver gives the task.
            model: the module that the method `model` has made.
            query: the new inputs.
        """
        raise UserError(f"{type(self).__name__} doesn't predict for new inputs.")

    def readable_inputs(self, setup: "Setup", paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        """Returns the paths for `prediction`, and the cause for each file that is left out.

        If the path in `example_query` is that of an image, the result is the readable images among `paths`.

        Args:
            setup: what the driver gives the task.
            paths: the files and folders that the user has given.
        """
        takes_images = str(dict(self.example_query).get("path")).endswith(IMAGE_SUFFIXES)
        if takes_images:
            return find_readable_files(paths, IMAGE_SUFFIXES, setup.cache_dir)
        return list(paths), {}

    def export_files(self, setup: "Setup", weights: Params) -> dict[str, bytes]:
        """Returns the contents of further files for an export, by the files' names.

        Args:
            setup: what the driver gives the task.
            weights: the tensors that are exported, by name.
        """
        return {}

    def export_format(self, setup: "Setup", model: Any) -> ExportFormat | None:
        """Returns the layout of an export's weights, or None for one `model.safetensors`.

        Args:
            setup: what the driver gives the task.
            model: the module that the method `model` has made.
        """
        return None

    def local_paths(self, setup: "Setup") -> list[str]:
        """Returns the paths that `setup.assets` hold though no setting names them. Exports shorten them."""
        return []

    def default_metric(self, scores: Scores) -> str:
        """Returns which of the `scores` picks the best: `metric`. Override it if that depends on the data."""
        return self.metric

    def examples(self, setup: "Setup") -> int | None:
        """Returns the number of training examples in the data of `setup`. Lengths in epochs need it."""
        return None

    def sources(self, setup: "Setup") -> Sources:
        """Returns digests of the data of `setup`, by which a resume or a replay notices and names a change.

        The result has a digest of each part of each example, as in `{"train/1.jpg": {"image": "9f..."}}`. By
        the part named "image", a score is marked if its images were also trained on.
        """
        return {}

    def example_digests(self, setup: "Setup", split: str) -> Sequence[Sequence[str]] | None:
        """Returns digests of each example's pictures or, for an example without any, of its text.

        An example that shares a digest with a parent's training data is left out of the scores. If this
        method returns None, such scores are only marked, by `sources`.

        Args:
            setup: what the driver gives the task.
            split: the split, whose examples are in the order of its `Evaluation`.
        """
        return None
