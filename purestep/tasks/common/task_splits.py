"""Loads a task's splits once for all stages, and gives the digests by which a run notices other data."""

from dataclasses import dataclass

from purestep.data.dataset import Data
from purestep.data.formats.conversation_entries import digest_in_name
from purestep.data.images.image_files import Images
from purestep.data.images.regions import Precomputed
from purestep.data.kinds import Kind
from purestep.data.packed_split import Split
from purestep.tasks.interface import Setup, Sources
from purestep.utils.errors import UserError, join_some, require
from purestep.utils.hashing import hash_text


@dataclass(frozen=True)
class TaskSplits:
    """The splits of a run's data, which are read when they are first asked for.

    Attributes:
        setup: has the path from `--data`, and keeps what was read.
        kind: the kind of annotation that the task needs.
        data: the settings for reading and splitting.
    """

    setup: Setup
    kind: Kind
    data: Data

    def split(self, name: str) -> Split | None:
        """Returns the split with this `name`, or None if it is empty. The split "all" is the whole data."""
        return self._load_split(name, features=None)

    def train_split(self) -> Split:
        """Returns the split "train". Raises a `UserError` if it is empty."""
        train = self.split("train")
        if train is not None:
            return train
        sizes = []
        for name in ("val", "test"):
            if split := self.split(name):
                sizes.append(f"{len(split)} in {name}")
        where = self.setup.data or "the scenes"
        raise UserError(
            f"The train split of {where} is empty. The others hold: {join_some(sizes) or 'none'}."
        )

    def sources(self) -> Sources:
        """Returns `Task.sources`: for each "SPLIT/NAME", the digests of its files and of its texts."""
        if "train" in self.setup.source_splits:
            self.train_split()  # It raises an error if there is nothing to train on.
        sources: dict[str, dict[str, str]] = {}
        for name in self.setup.source_splits:
            split = self.split(name)
            if not split:
                continue
            digests_by_part = {}
            for part, files in self._find_files_by_part(split).items():
                digests_by_part[part] = files.digests(self.setup.cache_dir)
                self.setup.watch_images(files, digests_by_part[part])
            for index, image in enumerate(split.image_names):
                sources[f"{name}/{image}"] = {
                    part: digests[index] for part, digests in digests_by_part.items()
                }
            for index, entry in enumerate(split.names):
                sources.setdefault(f"{name}/{entry}", {}).update(self._digest_texts(split, index))
        return sources

    def entry_digests(self, name: str) -> list[list[str]] | None:
        """Returns `Task.example_digests` for each entry of the split with this `name`.

        The result is None if the splits may share pictures on purpose.
        """
        split = self.split(name)
        if split is None:
            return []
        if self.data.split_by == "row" and len(split.images):
            return None
        # A parent's task may have given only the digests of its files, so the pixels' alone wouldn't do.
        file_digests = split.images.digests(self.setup.cache_dir)
        picture_digests = split.images.picture_digests(self.setup.cache_dir)
        all_digests = []
        for index in range(len(split)):
            digests = []
            for image in split.image_indices(index):
                digests += [file_digests[image], picture_digests[image]]
            if not digests:  # A conversation without images is named by its text.
                digests = [digest_in_name(split.names[index])]
            all_digests.append(digests)
        return all_digests

    def _load_split(self, name: str, features: Precomputed | None) -> Split | None:
        setup = self.setup
        is_whole = name == "all"
        require(setup.data or not is_whole, "The split 'all' needs --data.")
        arguments = (self.kind, setup.data, setup.cache_dir, features, tuple(setup.stage.train_on), is_whole)
        split = setup.memoize((self.data, arguments), lambda: self.data.load(*arguments)).get(name)
        if split and split.plan:
            setup.record_plan(split.plan)
        return split

    def _find_files_by_part(self, split: Split) -> dict[str, Images]:
        """Returns the files that the split's examples read, by what they are for."""
        return {"image": split.images}

    def _digest_texts(self, split: Split, index: int) -> dict[str, str]:
        items = split.items(index)
        for item in items:
            if isinstance(item, dict):
                item.pop("row", None)  # To move a row changes nothing.
        columns = split.image_columns(index)
        other_columns = {name: value for name, value in columns.items() if name not in split.used_columns}
        digests = {}
        if other_columns:
            digests["other columns"] = text_digest(other_columns)
        digests[self.kind.name] = text_digest(items)
        return digests


def text_digest(value: object) -> str:
    """Returns a short digest of a `value` that is made of texts, such as an image's captions."""
    return hash_text(ascii(value), digits=16)
