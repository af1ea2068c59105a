"""Writes small tables with images that all differ, and reads them as a run does."""

import csv
import hashlib
import json
import re
import shlex

from PIL import Image

from purestep.data import kinds
from purestep.data.dataset import Data
from purestep.utils.cache import cache_dir

NAMES = [f"p{index:02}.png" for index in range(20)]
SPLITS = ["train"] * 12 + ["val"] * 4 + ["test"] * 4


def picture(seed):
    return Image.frombytes("RGB", (8, 4), hashlib.sha256(str(seed).encode()).digest() * 3)


def write_pictures(folder, names=NAMES):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(name).save(folder / name)
    return folder


def write_table(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as lines:
        if file.suffix == ".csv":
            writer = csv.DictWriter(lines, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        elif file.suffix == ".jsonl":
            lines.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            json.dump(rows, lines)
    return file


def split_rows(**column):
    """A row for each of `NAMES` with its split, and one more column."""
    ((field, values),) = column.items()
    return [{"image": x, field: y, "split": z} for x, y, z in zip(NAMES, values, SPLITS, strict=True)]


def load(path, kind=kinds.CAPTIONS, **settings):
    options = {name: settings.pop(name) for name in ("whole", "train_on") if name in settings}
    return Data(**settings).load(kind, path, cache_dir(), **options)


def sizes(splits):
    return {name: len(split) for name, split in splits.items()}


def items_by_file(splits, root):
    """Each image's items, by the path of the file that a batch would read."""
    pairs = ((x.images.paths[i], x.items(i)) for x in splits.values() for i in range(len(x)))
    return {path.removeprefix(f"{root}/"): items for path, items in pairs}


def offered_flags(message):
    """The flags that a doubt offers, as a shell passes them on."""
    return [shlex.split(flag)[0] for flag in re.split(" or ", message.strip().rpartition("Give ")[2][:-1])]
