"""The common shape of tasks on images whose loss is a sum over examples.

Such a task says how examples become tensors (`make_batch_encoder`), what the model makes of those
(`forward`), and how that reads as a prediction (`make_recorder`). Training, evaluation and prediction follow.

An example's *content* is what the data says of it: an image's items, such as its captions or labels, or one
item if the data set is read `per_item`. Shapes: B examples.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from purestep.core.keys import derive_seed
from purestep.core.losses import Loss
from purestep.data.tables.reading_settings import SPLITS
from purestep.tasks.common.example_losses import (
    example_means,
    mean_scores,
    sum_over_examples,
    sums_per_example,
)
from purestep.tasks.common.image_examples import Examples
from purestep.tasks.common.image_inputs import Inputs
from purestep.tasks.common.image_task import ImageTask
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_query, measure_splits
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import UserError

# Takes the images' inputs, each example's content and each example's generator. Returns the whole batch.
BatchEncoder = Callable[[Inputs, list[Any], list[np.random.Generator]], Inputs]
# Takes an example's content, and its outputs of `forward` as NumPy values. Returns its prediction.
Recorder = Callable[[Any, dict[str, Any]], Record]


class Supervised(ImageTask):
    """A task on images with a per-example loss.

    A subclass needs `dataset`, `model`, `make_batch_encoder` and `forward`.

    Attributes:
        shown_score: the term or metric whose value for each example a report shows.
        file_format: "json" or "csv", for the file of predictions.
    """

    shown_score: ClassVar[str] = "accuracy"
    file_format: ClassVar[str] = "json"
    scores_batches = True

    @abstractmethod
    def make_batch_encoder(self, setup: Setup, examples: Examples) -> BatchEncoder:
        """Returns a function that adds the texts and targets of some of the `examples` to their images."""

    @abstractmethod
    def forward(self, model: Any, batch: Inputs) -> tuple[Loss, Inputs]:
        """Runs `model` on a `batch`. Returns the per-example loss, and outputs [B, ...] for the recorder."""

    def text_limit(self, setup: Setup) -> TextLimit | None:
        """Returns how long the model's texts may be. A task with a limit also has `make_token_counter`."""
        return None

    def make_token_counter(self, setup: Setup) -> Callable[[Any], int]:
        """Returns a function that gives the number of tokens that the model reads for an item."""
        raise NotImplementedError

    def measure_lengths(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the texts in these `splits`."""
        return measure_splits(self.dataset(setup), self.make_token_counter(setup), splits)

    def count_terms(self, batch: Inputs) -> Mapping[str, Tensor | int]:
        """Returns the count that each term of the loss will have for a `batch`, without running the model."""
        return {"loss": len(batch["example"])}

    def make_recorder(self, setup: Setup) -> Recorder:
        """Returns a function that turns one example's outputs into its prediction."""
        return lambda content, outputs: {}

    def identify_example(self, examples: Examples, example: int) -> Record:
        """Returns the fields by which a file of predictions names an `example` of the `examples`."""
        return {"image_id": examples.split.id(examples.image(example))}

    def score(self, records: list[Record]) -> Scores:
        """Returns the scores of a whole split's `records`."""
        return mean_scores(records)

    def example_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        """Returns the name of a score, and its value for each of the `records`."""
        return example_means(self.shown_score, records)

    def make_display_sample(self, content: Any, record: Record) -> Sample:
        """Returns an example's `content` and its `record` as people read them, without the picture."""
        return Sample("")

    def query_items(self, query: Query) -> list[Any]:
        """Returns the items that each image of a prediction's `query` gets, such as its questions."""
        raise UserError(f"{type(self).__name__} only pretrains, and doesn't predict for new inputs.")

    def loss(self, model: Any, batch: Inputs) -> Loss:
        """Returns the training loss of `model` on a `batch`."""
        example_loss, _ = self.forward(model, batch)
        return sum_over_examples(example_loss)

    def make_batch_fn(self, setup: Setup) -> Callable[[int, int], Inputs]:
        """Returns the function `batch(step, shard)` for training."""
        examples = self.dataset(setup).training_examples()
        encode = self.make_batch_encoder(setup, examples)

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.sample_examples(step, shard, len(examples))
            inputs, contents = examples.load_training_inputs(visits)
            return encode(inputs, contents, [visit.rng for visit in visits])

        return batch

    def training(self, setup: Setup, model: Any) -> Training:
        if limit := self.text_limit(setup):
            limit.check(*self.measure_lengths(setup))
        train_step = setup.make_train_step(model, self.loss, self.count_terms)
        return self.usual_training(setup, model, self.make_batch_fn(setup), train_step)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        examples = self.dataset(setup).examples(split)
        if examples is None:
            return None
        if limit := self.text_limit(setup):
            limit.check(*self.measure_lengths(setup, [split]))

        def show_example(example: int, record: Record) -> Sample:
            sample = self.make_display_sample(examples.content(example), record)
            return sample._replace(pixels=examples.picture(example))

        return replace(
            self._make_predictions(setup, model, examples, partial(self.identify_example, examples)),
            score=self.score,
            sample=show_example,
            example_scores=self.example_scores,
            file_format=self.file_format,
        )

    def prediction(self, setup: Setup, model: Any, query: Query) -> Evaluation:
        items = self.query_items(query)
        if limit := self.text_limit(setup):
            limit.check(measure_query(query, items, self.make_token_counter(setup)))
        examples = self.dataset(setup).new_examples(query, items)

        def identify(example: int) -> Record:
            fields = {"image": examples.split.names[examples.image(example)]}
            if query.texts:
                fields["text"] = query.texts[example % len(query.texts)]
            return fields

        return self._make_predictions(setup, model, examples, identify)

    def _make_predictions(
        self, setup: Setup, model: Any, examples: Examples, identify: Callable[[int], Record]
    ) -> Evaluation:
        """Returns an evaluation that gives each example's record, and no scores."""
        encode = self.make_batch_encoder(setup, examples)
        record_outputs = self.make_recorder(setup)

        def batch(indices: range) -> Inputs:
            inputs = examples.load_inputs(indices)
            contents = [examples.content(index) for index in indices]
            return encode(inputs, contents, make_evaluation_rngs(indices))

        def make_records(indices: range, result: tuple[Loss, Inputs]) -> list[Record]:
            loss, outputs = result
            arrays = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
            records = []
            for row, (index, sums) in enumerate(zip(indices, sums_per_example(loss), strict=True)):
                example_outputs = {name: array[row] for name, array in arrays.items()}
                prediction = record_outputs(examples.content(index), example_outputs)
                records.append(identify(index) | prediction | {"_sums": sums})
            return records

        return Evaluation(len(examples), batch, setup.make_eval_step(model, self.forward), make_records)


def make_evaluation_rngs(indices: Sequence[int]) -> list[np.random.Generator]:
    """Returns a generator for each of the examples at `indices`, which depends on that index alone.

    An evaluation then masks and cuts the same way at every step, in every run and at any batch size.
    """
    return [np.random.default_rng(derive_seed("evaluation", index)) for index in indices]
