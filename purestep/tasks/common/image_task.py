"""The base class of the tasks on images. It answers what the driver asks about their data."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from purestep.core.state import TrainState
from purestep.core.step import Metrics
from purestep.core.trees import Params, Tree
from purestep.data.images.image_checks import find_readable_files
from purestep.data.images.regions import REGION_SUFFIXES
from purestep.tasks.common.image_dataset import Dataset
from purestep.tasks.interface import Setup, Sources, Task, Training


class ImageTask(Task):
    """A task whose data is a `Dataset` of images."""

    @abstractmethod
    def dataset(self, setup: Setup) -> Dataset:
        """Returns the task's data for this `setup`. That is cheap, since no file is read yet."""

    def examples(self, setup: Setup) -> int:
        dataset = self.dataset(setup)
        train = dataset.train_split()
        return train.item_count() if dataset.per_item else len(train)

    def sources(self, setup: Setup) -> Sources:
        """Returns digests of the examples, by which a resume notices other data."""
        return self.dataset(setup).sources()

    def example_digests(self, setup: Setup, split: str) -> list[list[str]] | None:
        dataset = self.dataset(setup)
        entry_digests = dataset.entry_digests(split)
        entries = dataset.split(split)
        if not (entry_digests and entries and dataset.per_item):
            return entry_digests
        item_digests = []
        for index, digests in enumerate(entry_digests):
            item_digests += [digests] * len(entries.item_indices(index))
        return item_digests

    def readable_inputs(self, setup: Setup, paths: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        if self.example_query and self.dataset(setup).vision.precomputed_features():
            return find_readable_files(paths, REGION_SUFFIXES, setup.cache_dir)
        return super().readable_inputs(setup, paths)

    def export_files(self, setup: Setup, weights: Params) -> dict[str, bytes]:
        return self.dataset(setup).vision.export_files(setup, weights)

    def usual_training(
        self,
        setup: Setup,
        model: torch.nn.Module,
        batch: Callable[[int, int], Tree],
        train_step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]],
    ) -> Training:
        """Returns a `Training` that starts from the model's weights, and names an example by its image.

        Args:
            setup: the stage's setup.
            model: the task's model.
            batch: builds one shard, given the step and the shard's index.
            train_step: the pure step.
        """
        examples = self.dataset(setup).training_examples()
        return Training(
            lambda: setup.init_state(model),
            batch,
            train_step,
            lambda example: f"train/{examples.split.names[examples.image(example)]}",
        )
