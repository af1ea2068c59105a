"""The common shape of tasks on images whose loss is a sum over examples.

Such a task says how contents become tensors, what the model makes of them, and how that reads as a record.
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
from purestep.data.formats.entries import SPLITS
from purestep.tasks.common.dataset import Examples, ImageTask
from purestep.tasks.common.terms import example_means, mean_scores, summed, sums_per_example
from purestep.tasks.common.text_limits import Lengths, TextLimit, measure_query, measure_splits
from purestep.tasks.common.vision import Inputs
from purestep.tasks.interface import Evaluation, Query, Record, Sample, Scores, Setup, Training
from purestep.utils.errors import UserError

# From the images' inputs, and each example's content and generator, to the whole batch.
Encode = Callable[[Inputs, list[Any], list[np.random.Generator]], Inputs]


class Supervised(ImageTask):
    shown_score: ClassVar[str] = "accuracy"  # the mean whose value for each example a report shows
    file_format: ClassVar[str] = "json"
    scores_batches = True

    @abstractmethod
    def encoder(self, setup: Setup, examples: Examples) -> Encode: ...

    @abstractmethod
    def forward(self, model: Any, batch: Inputs) -> tuple[Loss, Inputs]:
        """The loss per example, as in `terms`, and outputs [B, ...] for the records."""

    def text_limit(self, setup: Setup) -> TextLimit | None:
        """Returns how long the model's texts may be. A task that has a limit also has `token_counter`."""
        return None

    def token_counter(self, setup: Setup) -> Callable[[Any], int]:
        """Returns a function that gives the number of tokens that the model reads for an item."""
        raise NotImplementedError

    def measure(self, setup: Setup, splits: Sequence[str] = SPLITS) -> list[Lengths]:
        """Returns the lengths of the texts in these splits."""
        return measure_splits(self.dataset(setup), self.token_counter(setup), splits)

    def counts(self, batch: Inputs) -> Mapping[str, Tensor | int]:
        """Each term's count."""
        return {"loss": len(batch["example"])}

    def recorder(self, setup: Setup) -> Callable[[Any, dict[str, Any]], Record]:
        """From an example's content and its outputs, as numpy values, to its record."""
        return lambda content, outputs: {}

    def identity(self, examples: Examples, example: int) -> Record:
        return {"image_id": examples.split.id(examples.image(example))}

    def score(self, records: list[Record]) -> Scores:
        return mean_scores(records)

    def example_scores(self, records: list[Record]) -> tuple[str, list[float]]:
        return example_means(self.shown_score, records)

    def shown(self, content: Any, record: Record) -> Sample:
        return Sample("")

    def new_items(self, query: Query) -> list[Any]:
        """The items that `predict` gives each image."""
        raise UserError(f"{type(self).__name__} only pretrains, and doesn't predict for new inputs.")

    def loss(self, model: Any, batch: Inputs) -> Loss:
        return summed(self.forward(model, batch)[0])

    def make_batch(self, setup: Setup) -> Callable[[int, int], Inputs]:
        examples = self.dataset(setup).training_examples()
        encode = self.encoder(setup, examples)

        def batch(step: int, shard: int) -> Inputs:
            visits = setup.sample_examples(step, shard, len(examples))
            return encode(*examples.drawn(visits), [visit.rng for visit in visits])

        return batch

    def training(self, setup: Setup, model: Any) -> Training:
        if limit := self.text_limit(setup):
            limit.check(*self.measure(setup))
        train_step = setup.make_train_step(model, self.loss, self.counts)
        return self.usual_training(setup, model, self.make_batch(setup), train_step)

    def evaluation(self, setup: Setup, model: Any, split: str) -> Evaluation | None:
        examples = self.dataset(setup).examples(split)
        if examples is None:
            return None
        if limit := self.text_limit(setup):
            limit.check(*self.measure(setup, [split]))

        def sample(example: int, record: Record) -> Sample:
            return self.shown(examples.content(example), record)._replace(pixels=examples.picture(example))

        return replace(
            self._evaluation(setup, model, examples, partial(self.identity, examples)),
            score=self.score,
            sample=sample,
            example_scores=self.example_scores,
            file_format=self.file_format,
        )

    def prediction(self, setup: Setup, model: Any, query: Query) -> Evaluation:
        items = self.new_items(query)
        if limit := self.text_limit(setup):
            limit.check(measure_query(query, items, self.token_counter(setup)))
        examples = self.dataset(setup).new_examples(query, items)

        def identity(example: int) -> Record:
            text = {"text": query.texts[example % len(query.texts)]} if query.texts else {}
            return {"image": examples.split.names[examples.image(example)], **text}

        return self._evaluation(setup, model, examples, identity)

    def _evaluation(
        self, setup: Setup, model: Any, examples: Examples, identity: Callable[[int], Record]
    ) -> Evaluation:
        encode, record = self.encoder(setup, examples), self.recorder(setup)

        def batch(indices: range) -> Inputs:
            return encode(
                examples.plain(indices), [examples.content(i) for i in indices], fixed_rngs(indices)
            )

        def records(indices: range, result: tuple[Loss, Inputs]) -> list[Record]:
            outputs = {name: x.cpu().numpy() for name, x in result[1].items()}
            return [
                identity(index)
                | record(examples.content(index), {name: x[row] for name, x in outputs.items()})
                | {"_sums": sums}
                for row, (index, sums) in enumerate(zip(indices, sums_per_example(result[0]), strict=True))
            ]

        return Evaluation(len(examples), batch, setup.make_eval_step(model, self.forward), records)


def fixed_rngs(indices: Sequence[int]) -> list[np.random.Generator]:
    """An evaluation masks and cuts the same way at every step, in every run and at any batch size."""
    return [np.random.default_rng(derive_seed("evaluation", index)) for index in indices]
