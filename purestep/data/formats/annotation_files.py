"""Chooses the files that hold a folder's annotations, and joins those of its splits."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from purestep.data.containers.records import Container, may_hold_container
from purestep.data.formats.entries import Annotations, Entry
from purestep.data.formats.image_column import prepare_table
from purestep.data.formats.image_paths import holds_annotations
from purestep.data.formats.split_lists import IMAGE_LIST, with_listed_splits
from purestep.data.images.finding import IMAGE_SUFFIXES, SEARCH_DEPTH, files_below
from purestep.data.tables.joins import joined_file
from purestep.data.tables.plan import Plan, either
from purestep.data.tables.reading_settings import SPLIT_WORDS
from purestep.data.tables.table import OTHER_SPREADSHEETS, Table
from purestep.data.tables.workbooks import WORKBOOK_SUFFIXES
from purestep.utils import archives
from purestep.utils.errors import UserError, require, some
from purestep.utils.files import cache_dir

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".token")
_ABOUT_THE_DATA = re.compile(r"\.|~\$|readme|licen[cs]e|dataset[-_](info|metadata)|metadata\.json$")
_ABOUT_A_CONTAINER = re.compile(r"(state|dataset_dict|.*_stats|_?info|sizes|id2label|label2id)\.json")


def unwrapped(path: Path) -> Path:
    """A zip file mostly holds one folder with everything in it, and may itself be all that a folder holds."""
    while archives.is_dir(path):
        inner, *others = [each for each in archives.children(path) if each.name[0] != "."] or [path]
        if others or inner == path or not (archives.is_dir(inner) and archives.leads_into_zip(inner)):
            break
        path = inner
    return path


def annotation_files(folder: Path, plan: Plan) -> list[Path]:
    """The files that may hold annotations: in `folder`, in its annotations folder, or in those of splits."""
    children = (folder / name for name in archives.listing(folder)[0])
    inner = (each for each in children if holds_annotations(each) or plan.stated.split_of_folder(each.name))
    suffixes = _SUFFIXES + WORKBOOK_SUFFIXES + OTHER_SPREADSHEETS
    return [
        directory / name
        for directory in [folder, *inner]
        for name in archives.listing(directory)[1]
        if name.lower().removesuffix(".gz").endswith(suffixes)
        and not (_ABOUT_THE_DATA.match(name.lower()) or IMAGE_LIST.fullmatch(name))
        and directory / name != joined_file(plan)
    ]


def stated_files(folder: Path, plan: Plan) -> list[Path]:
    found = []
    for pattern in plan.stated.files:
        own = [folder / pattern]
        if not archives.is_file(own[0]):
            below = map(Path, files_below(folder, ("",), SEARCH_DEPTH))
            own = [file for file in below if fnmatchcase(file.relative_to(folder).as_posix(), pattern)]
        require(own, f"--files (Data.files): {folder} holds no {pattern}.")
        found += own
    return list(dict.fromkeys(found))


def chosen_container(path: Path, plan: Plan, likely: str = "") -> Container | None:
    """An archive or a Parquet file that lies beside loose images and their annotations is passed over."""
    stated = plan.stated
    if not may_hold_container(path):
        return None
    from purestep.data.containers.finding import find_container  # Its imports would slow `score` down.

    container = find_container(path, cache_dir())
    if container is None or not archives.is_dir(path):
        return container
    if stated.files:
        wanted = set(stated_files(path, plan))
        parts = [part for part in container.parts if part.path in wanted]
        plan.pass_over(part.path for part in container.parts if part.path not in wanted)
        return Container(container.format, parts) if parts else None
    rivals = [file for file in annotation_files(path, plan) if not _ABOUT_A_CONTAINER.fullmatch(file.name)]
    if any(files_below(path, IMAGE_SUFFIXES, SEARCH_DEPTH)):
        is_meant = container.format != "webdataset" and not rivals
    else:
        is_meant = not any(
            re.search(rf"{likely}|\.(csv|tsv|jsonl|xlsx)", file.name.lower()) for file in rivals
        )
    if stated.has_format(container.format) or (is_meant and stated.format is None):
        plan.pass_over(rivals)
        return container
    plan.pass_over(part.path for part in container.parts)
    return None


def read_by_split(
    path: Path, read_prepared: Callable[[Table], Annotations], likely: str, plan: Plan
) -> Annotations:
    """Reads a file, a container, a folder's only annotation file, or its files for the different splits.

    Where some names match the pattern `likely`, only those files count.
    """

    def read_table(table: Table) -> Annotations:
        return read_prepared(prepare_table(table))

    if container := chosen_container(path, plan, likely):
        from purestep.data.formats.container_tables import read_container

        return read_container(container, read_table, plan)
    if not archives.is_dir(path):
        require(
            not plan.stated.files,
            f"--files (Data.files) chooses among a folder's files, and {path} is a file.",
        )
        return with_listed_splits(read_table(Table.read(path, plan)), path, plan)
    stated, candidates = plan.stated, annotation_files(path, plan)
    files = stated_files(path, plan)
    if not files:
        files = [file for file in candidates if re.search(likely, file.name.lower())] or candidates
        files += _other_splits(files, candidates, plan)
    require(files, f"{path} holds no file of {plan.kind}. The formats are listed in docs/reference/data.md.")
    if len(files) == 1 and not stated.split_of_folder(files[0].parent.name):
        return with_listed_splits(read_table(Table.read(files[0], plan)), files[0], plan)
    splits = [stated.split_in_name(file.name) or stated.split_of_folder(file.parent.name) for file in files]
    require(
        stated.files or (None not in splits and len(set(splits)) == len(files)),
        f"{path} holds several files that could be the {plan.kind}: {some(list(map(plan.name, files)))}. "
        f"Give {either(f'--files={plan.name(file)}' for file in files[:5])}, or several with commas. If "
        "one adds columns to another's rows, give it as --join=FILE:KEY.",
    )
    parts = []
    for file, split in zip(files, splits, strict=True):
        try:
            parts.append(read_table(Table.read(file, plan)))
        except UserError as error:
            others = ",".join(plan.name(other) for other in files if other != file)
            if split != "test" or not others:
                raise
            raise UserError(f"{error} To do without it, give {either([f'--files={others}'])}.") from None
    for file, part in zip(files, parts, strict=True):
        # A name may count from the file's own folder, as in Hugging Face's layout, or from its namesake.
        folder = path / file.name.partition(".")[0] if file.parent == path else file.parent
        for entry in part.entries if archives.is_dir(folder) and not plan.stated.image_path else ():
            if archives.exists(folder / entry.file):
                entry.file = f"{plan.name(folder)}/{entry.file}"
    return joined(parts, splits if len(files) > 1 else [None], plan)


def _other_splits(files: list[Path], candidates: list[Path], plan: Plan) -> list[Path]:
    """Such as val.csv beside captions_train.csv: named for a split that is lacking, and for nothing else."""

    def words(file: Path) -> list[str]:
        return re.findall("[a-z]+", file.name.lower())

    split_in_name = plan.stated.split_in_name
    covered = {split_in_name(file.name) for file in files}
    allowed = {*SPLIT_WORDS, *(word for file in files for word in words(file))}
    return [
        file
        for file in (candidates if None not in covered else ())
        if split_in_name(file.name) not in {None, *covered} and allowed.issuperset(words(file))
    ]


def joined(parts: Sequence[Annotations], splits: Sequence[str | None], plan: Plan) -> Annotations:
    """Each file's annotations, with the split that its name gives."""
    entries: dict[tuple[str, str | None], Entry] = {}
    for part, split in zip(parts, splits, strict=True):
        for entry in part.entries:
            if split and not entry.split:
                entry.split = split
                plan.splits_from += ["the names of the files"] * (
                    "the names of the files" not in plan.splits_from
                )
            if (known := entries.setdefault((entry.file, entry.split), entry)) is not entry:
                known.extend(entry.items, entry.columns)
    return Annotations(
        parts[0].format,
        list(entries.values()),
        [
            fault._replace(split=fault.split or split)
            for part, split in zip(parts, splits, strict=True)
            for fault in part.broken
        ],
        list(dict.fromkeys(name for part in parts for name in part.classes)),
        is_unlabelled=all(part.is_unlabelled for part in parts),
    )
