"""The parts of a reading that the user states. Whatever isn't stated is told from the data."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from purestep.utils.errors import did_you_mean, require, require_choice
from purestep.utils.files import require_encoding

SPLITS = ("train", "val", "test")
# What `--columns` calls each field, and what the readers call it.
FIELDS = {
    "image": "file", "image_id": "id", "split": "split", "caption": "caption", "label": "label",
    "question": "question", "answer": "answers", "options": "options", "question_id": "question_id",
    "answer_type": "type", "conversation": "conversation", "text": "text", "tags": "tags",
    "context": "context", "answer_start": "answer_start", "completion": "completion", "system": "system",
    "desirable": "desirable",
}  # fmt: skip
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SET = re.compile(r"[\s_-]*(set|split|data|images|imgs)$")

# Such as {split}, or {image:012} for a number that is filled up with zeros.
_PLACEHOLDER = re.compile(r"\{([^{}:]+)(?::0(\d\d?)d?)?\}")
ANY_FOLDER = "**/{image}"

Names = Mapping[str, str | Sequence[str]]


@dataclass(frozen=True)
class Stated:
    """Holds the settings of `Data` that the readers need. `Data` describes them."""

    files: Sequence[str] = ()
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    columns: Names | None = None
    split_names: Names | None = None
    split_by: str = "image"
    label_separator: str | None = None
    labels_per_image: str | None = None
    label_case: str | None = None
    decimal_mark: str | None = None
    image_dir: str | None = None
    image_path: str | None = None
    join: str | None = None

    def __post_init__(self) -> None:
        require(_is_names(self.files) and not isinstance(self.files, str), "Data.files must list file names.")
        _check_names("columns", self.columns, list(FIELDS), "{'image': 'img_id', 'caption': 'alt_text'}")
        _check_names("split_names", self.split_names, SPLITS, "{'train': ['fold1', 'fold2'], 'val': 'fold3'}")
        names = [name.casefold() for own in (self.split_names or {}).values() for name in _listed(own)]
        require(
            len(set(names)) == len(names),
            "--split_names (Data.split_names) gives one name to several splits.",
        )
        require_choice("Data.split_by", self.split_by, ("image", "row"))
        require(self.label_separator != "", "--label_separator (Data.label_separator) can't be empty.")
        if self.encoding is not None:
            require_encoding(self.encoding)
        for name, choices in (
            ("labels_per_image", ("one", "several")),
            ("label_case", ("keep", "ignore")),
            ("decimal_mark", ("point", "comma", "none")),
        ):
            if getattr(self, name) is not None:
                require_choice(f"--{name} (Data.{name})", getattr(self, name), choices)
        if self.image_path is not None:
            require(
                placeholders(self.image_path) and not set("{}") & set(_PLACEHOLDER.sub("", self.image_path)),
                "--image_path (Data.image_path) names columns in braces, as in '{split}/{id}/{image}', "
                f"unlike {self.image_path!r}.",
            )
        require(
            self.join is None or ":" in self.join.strip(":"),
            "--join (Data.join) takes a file and a column, as in images.csv:image_id. If the two tables call "
            "the column differently, write images.csv:NAME_HERE=NAME_THERE.",
        )

    def columns_of(self, field: str) -> list[str] | None:
        """None if nothing is stated for a reader's field, and an empty list if it is to have no column."""
        return next(
            (_listed(own) for name, own in (self.columns or {}).items() if FIELDS[name] == field), None
        )

    def has_format(self, format: str) -> bool:
        return self.format is not None and re.sub("[_-]", " ", self.format.lower()) == format

    def split_called(self, name: str) -> str | None:
        """The split that a whole name stands for, such as "val" or "trainset", but not "test_tube"."""
        if split := self._stated_split(name):
            return split
        word = name.strip().lower()
        if word not in SPLIT_WORDS:
            word = _SET.sub("", unicodedata.normalize("NFKC", word).strip(" ."))
        return SPLIT_WORDS.get(word)

    def split_of_folder(self, name: str) -> str | None:
        """It may end with a year, as in "val2017"."""
        return self.split_called(name) or self.split_called(name.rstrip("0123456789"))

    def split_in_name(self, name: str) -> str | None:
        """For the name of a file, which may hold other words too."""
        parts = [name, name.partition(".")[0], *re.split(r"[./_-]", name)]
        words = re.findall(r"[a-z]+", name.lower().replace("images", ""))
        return next(filter(None, [*map(self._stated_split, parts), *map(self.split_called, words)]), None)

    def _stated_split(self, name: str) -> str | None:
        for split, own in (self.split_names or {}).items():
            if name.casefold() in map(str.casefold, _listed(own)):
                return split
        return None


def placeholders(pattern: str) -> list[str]:
    """Returns the names that a pattern for an image's path has in braces."""
    return [match[1] for match in _PLACEHOLDER.finditer(pattern)]


def fill_pattern(pattern: str, values: Mapping[str, object]) -> str:
    """Returns the path that a pattern gives for a value of each of its `placeholders`."""
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]).strip().zfill(int(match[2] or 0)), pattern)


def _listed(names: str | Sequence[str]) -> list[str]:
    return list(filter(None, [names] if isinstance(names, str) else names))


def _is_names(value: object) -> bool:
    return isinstance(value, str | list | tuple) and all(isinstance(name, str) for name in value)


def _check_names(setting: str, value: Names | None, keys: Sequence[str], example: str) -> None:
    is_valid = value is None or (isinstance(value, Mapping) and all(map(_is_names, value.values())))
    require(is_valid, f"Data.{setting} must be a dictionary of names, such as {example}.")
    for key in value or {}:
        require(
            key in keys,
            f"--{setting} (Data.{setting}) has no {key!r}.{did_you_mean(str(key), keys)} It takes "
            f"NAME=ITS_NAME_IN_THE_DATA, where NAME is one of {', '.join(keys)}.",
        )
