"""The settings that say how a data set's files are read. Whatever isn't set is told from the data."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from purestep.utils.errors import did_you_mean, require, require_choice
from purestep.utils.files import require_encoding

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# A *field* is something that a reader wants from each row, whatever the file calls its column. The keys here
# are the fields' names in `--columns`, and the values are their names in the readers.
FIELDS = {
    "image": "file", "image_id": "id", "split": "split", "caption": "caption", "label": "label",
    "question": "question", "answer": "answers", "options": "options", "question_id": "question_id",
    "answer_type": "type", "conversation": "conversation", "text": "text", "tags": "tags",
    "context": "context", "answer_start": "answer_start", "completion": "completion", "system": "system",
    "desirable": "desirable", "chosen": "chosen", "rejected": "rejected",
}  # fmt: skip
FIELD_NAMES_IN_FLAG = {in_readers: in_flag for in_flag, in_readers in FIELDS.items()}
# The `image_path` that accepts a file of the right name in any folder.
ANY_FOLDER = "**/{image}"

_AFTER_SPLIT_WORD = re.compile(r"[\s_-]*(set|split|data|images|imgs)$")
# Such as {split}, or {image:012} for a number that is filled up with zeros.
_PLACEHOLDER = re.compile(r"\{([^{}:]+)(?::0(\d\d?)d?)?\}")

Names = Mapping[str, str | Sequence[str]]


def _describe_flag(metavar: str, help: str, form: str = "text", needs_images: bool = False) -> dict[str, Any]:
    """Returns a setting's metadata, from which the commands make the flag of the same name.

    Args:
        metavar: what stands for the value in `--help`.
        help: the flag's description there.
        form: how the value is typed: "text", "number", "names" (A,B) or "pairs" (KEY=A,KEY=B).
        needs_images: whether a command that opens no image should do without the flag.
    """
    return {"metavar": metavar, "help": help, "form": form, "needs_images": needs_images}


@dataclass(frozen=True)
class ReadingSettings:
    """What the user states about how a data set is read.

    This is the only list of these settings, and each is described where it is declared. `Data` inherits them
    as gin settings, and the commands make a flag of each.

    Example:
        >>> settings = ReadingSettings(columns={"image": "img_id"}, split_names={"val": "fold3"})
        >>> settings.columns_of("file"), settings.split_for_name("Fold3")
        (['img_id'], 'val')
    """

    image_dir: str | None = field(
        default=None,
        metadata=_describe_flag(
            "DIR", "where the images lie, if not below the annotations", needs_images=True
        ),
    )
    _: KW_ONLY
    files: Sequence[str] = field(
        default=(),
        metadata=_describe_flag(
            "NAME,...",
            "the annotation, Parquet or tar files in the folder; * stands for anything",
            form="names",
        ),
    )
    format: str | None = field(
        default=None,
        metadata=_describe_flag("NAME", "such as csv, jsonl, parquet, webdataset or 'class folders'"),
    )
    encoding: str | None = field(
        default=None, metadata=_describe_flag("NAME", "of text files, such as cp1251 or shift_jis")
    )
    sheet: str | None = field(default=None, metadata=_describe_flag("NAME", "of an Excel workbook"))
    columns: Names | None = field(
        default=None,
        metadata=_describe_flag("FIELD=NAME,...", "such as image=img_id,caption=alt_text", form="pairs"),
    )
    split_names: Names | None = field(
        default=None,
        metadata=_describe_flag("SPLIT=NAME,...", "such as train=fold1,train=fold2,val=fold3", form="pairs"),
    )
    split_by: str = field(
        default="image", metadata=_describe_flag("image|row", "row allows one image in several splits")
    )
    label_separator: str | None = field(
        default=None,
        metadata=_describe_flag(
            "TEXT", "between several labels in a cell: a character, space, comma or none"
        ),
    )
    labels_per_image: str | None = field(
        default=None,
        metadata=_describe_flag("one|several", "what it means that a table lists an image with two labels"),
    )
    label_case: str | None = field(
        default=None, metadata=_describe_flag("keep|ignore", "whether cat and Cat are two classes")
    )
    decimal_mark: str | None = field(
        default=None,
        metadata=_describe_flag(
            "point|comma|none", "of the numbers in columns for rewards; none keeps 1,234 as text"
        ),
    )
    image_path: str | None = field(
        default=None,
        metadata=_describe_flag(
            "PATTERN", "each image's path, with columns in braces, such as '{split}/{id}/{image}'"
        ),
    )
    join: str | None = field(
        default=None,
        metadata=_describe_flag("FILE:KEY", "a table whose columns are added to the rows with the same key"),
    )
    image_bits: int | None = field(
        default=None,
        metadata=_describe_flag(
            "N", "how many bits the 16-bit images use, such as 12", form="number", needs_images=True
        ),
    )

    def __post_init__(self) -> None:
        require(_is_names(self.files) and not isinstance(self.files, str), "Data.files must list file names.")
        _check_names("columns", self.columns, list(FIELDS), "{'image': 'img_id', 'caption': 'alt_text'}")
        _check_names("split_names", self.split_names, SPLITS, "{'train': ['fold1', 'fold2'], 'val': 'fold3'}")
        split_names = []
        for names in (self.split_names or {}).values():
            split_names += [name.casefold() for name in _list_names(names)]
        require(
            len(set(split_names)) == len(split_names),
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
            has_stray_brace = set("{}") & set(_PLACEHOLDER.sub("", self.image_path))
            require(
                list_placeholders(self.image_path) and not has_stray_brace,
                "--image_path (Data.image_path) names columns in braces, as in '{split}/{id}/{image}', "
                f"unlike {self.image_path!r}.",
            )
        require(
            self.join is None or ":" in self.join.strip(":"),
            "--join (Data.join) takes a file and a column, as in images.csv:image_id. If the two tables call "
            "the column differently, write images.csv:NAME_HERE=NAME_THERE.",
        )
        require(
            self.image_bits in (None, *range(8, 17)), "--image_bits (Data.image_bits) must be from 8 to 16."
        )

    def columns_of(self, field: str) -> list[str] | None:
        """Returns the columns that are stated for a reader's `field`, or None if nothing is stated.

        An empty list says that the field is to have no column, as after `--columns=image=`.
        """
        for name, columns in (self.columns or {}).items():
            if FIELDS[name] == field:
                return _list_names(columns)
        return None

    def has_format(self, format: str) -> bool:
        """Returns whether this `format` is the stated one, however that is spelled."""
        return self.format is not None and re.sub("[_-]", " ", self.format.lower()) == format

    def split_for_name(self, name: str) -> str | None:
        """Returns the split that a whole `name` stands for, as "trainset" does but not "test_tube"."""
        if split := self._find_stated_split(name):
            return split
        word = name.strip().lower()
        if word not in SPLIT_WORDS:
            word = _AFTER_SPLIT_WORD.sub("", unicodedata.normalize("NFKC", word).strip(" ."))
        return SPLIT_WORDS.get(word)

    def split_of_folder(self, name: str) -> str | None:
        """Returns the split that a folder's `name` stands for. The name may end with a year: "val2017"."""
        return self.split_for_name(name) or self.split_for_name(name.rstrip("0123456789"))

    def split_in_name(self, name: str) -> str | None:
        """Returns the split that a file's `name` mentions among other words, as in "captions_val.csv"."""
        for part in (name, name.partition(".")[0], *re.split(r"[./_-]", name)):
            if split := self._find_stated_split(part):
                return split
        for word in re.findall(r"[a-z]+", name.lower().replace("images", "")):
            if split := self.split_for_name(word):
                return split
        return None

    def _find_stated_split(self, name: str) -> str | None:
        for split, names in (self.split_names or {}).items():
            if name.casefold() in map(str.casefold, _list_names(names)):
                return split
        return None


def list_placeholders(pattern: str) -> list[str]:
    """Returns the names that a `pattern` for an image's path has in braces."""
    return [match[1] for match in _PLACEHOLDER.finditer(pattern)]


def fill_pattern(pattern: str, values: Mapping[str, object]) -> str:
    """Returns the path that a `pattern` gives with these `values` for its placeholders.

    Example:
        >>> fill_pattern("{split}/{image:05}.jpg", {"split": "val", "image": 42})
        'val/00042.jpg'
    """

    def spell_value(placeholder: re.Match[str]) -> str:
        name, width = placeholder.groups()
        return str(values[name]).strip().zfill(int(width or 0))

    return _PLACEHOLDER.sub(spell_value, pattern)


def _list_names(names: str | Sequence[str]) -> list[str]:
    if isinstance(names, str):
        names = [names]
    return [name for name in names if name]


def _is_names(value: object) -> bool:
    return isinstance(value, str | list | tuple) and all(isinstance(name, str) for name in value)


def _check_names(setting: str, value: Names | None, keys: Sequence[str], example: str) -> None:
    if value is None:
        return
    is_valid = isinstance(value, Mapping) and all(map(_is_names, value.values()))
    require(is_valid, f"Data.{setting} must be a dictionary of names, such as {example}.")
    for key in value:
        require(
            key in keys,
            f"--{setting} (Data.{setting}) has no {key!r}.{did_you_mean(str(key), keys)} It takes "
            f"NAME=ITS_NAME_IN_THE_DATA, where NAME is one of {', '.join(keys)}.",
        )
