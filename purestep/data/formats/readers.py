"""Reads the annotations at a path, in whichever format they are. To add a format, list its reader here.

`read_annotations` tries the `READERS` of a kind in turn. Most data is in tables, which `read_tables` handles
alike for every kind: it chooses the files, opens each as a `Table`, and hands that to the kind's function.
For a CSV file of captions, go on in `data/tables/table.py`, and then in `caption_formats.py`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from purestep.data.formats import caption_formats, label_formats, question_formats, statement_formats
from purestep.data.formats.annotation_files import choose_container, choose_files, skip_wrapping_folders
from purestep.data.formats.caption_text_files import read_caption_text_files
from purestep.data.formats.container_tables import read_container
from purestep.data.formats.entries import Annotations, merge_annotations
from purestep.data.formats.image_column import resolve_image_column
from purestep.data.formats.image_folders import read_class_folders, read_images
from purestep.data.formats.image_paths import prefix_split_folder
from purestep.data.formats.label_tables import settle_label_case
from purestep.data.formats.plan_checks import complete_plan
from purestep.data.formats.split_lists import apply_split_lists
from purestep.data.tables.plan import Plan, join_flags
from purestep.data.tables.table import Table
from purestep.utils import archives
from purestep.utils.errors import UserError, require

# Reads a file or a folder, or returns None if that isn't in its format.
Reader = Callable[[Path, Plan], Annotations | None]
TableReader = Callable[[Table], Annotations]


def read_annotations(kind: str, path: Path, plan: Plan | None = None) -> Annotations:
    r"""Reads a data set's annotations. It opens no image file, and holds out no split.

    Args:
        kind: one of the keys of `READERS`, such as "captions".
        path: a file or a folder, which may lie in a zip file.
        plan: a new plan with the user's settings. It is filled in, and becomes the result's `plan`.

    Returns:
        The annotations. Their plan says how they were read, and may hold doubts.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = Path(folder, "captions.csv")
        ...     _ = file.write_text("image,caption\ncat.jpg,A cat.\ncat.jpg,It sleeps.")
        ...     annotations = read_annotations("captions", file)
        >>> [(entry.file, entry.items) for entry in annotations.entries]
        [('cat.jpg', ['A cat.', 'It sleeps.'])]
    """
    require(archives.exists(path), f"{path} doesn't exist.")
    plan = plan or Plan()
    plan.kind = kind
    plan.path = skip_wrapping_folders(path)
    for read in READERS[kind]:
        annotations = read(plan.path, plan)
        if annotations is not None:
            complete_plan(plan, annotations)
            if kind == "labels":
                settle_label_case(annotations, plan)
            annotations.plan = plan
            return annotations
    raise UserError(f"{path} is in no known format of {kind}.")


def read_tables(path: Path, plan: Plan, read_table: TableReader, likely_names: str) -> Annotations:
    """Reads a container, a file, a folder's only annotation file, or its files for the different splits.

    Args:
        path: the file or folder.
        plan: has the user's settings, and gets each choice.
        read_table: turns one table into annotations.
        likely_names: a regular expression. If it is found in the names of some files, only those count.
    """

    def read(table: Table) -> Annotations:
        # The table comes back with the same rows, and with the column that names their images settled.
        return read_table(resolve_image_column(table))

    def read_single_file(file: Path) -> Annotations:
        annotations = read(Table.read(file, plan))
        apply_split_lists(annotations, file, plan)  # if there are lists such as train.txt beside the file
        return annotations

    if container := choose_container(path, plan, likely_names):
        return read_container(container, read, plan)
    if not archives.is_dir(path):
        require(
            not plan.settings.files,
            f"--files (Data.files) chooses among a folder's files, and {path} is a file.",
        )
        return read_single_file(path)

    splits_by_file = choose_files(path, plan, likely_names)
    files = list(splits_by_file)
    if len(files) == 1 and not plan.settings.split_of_folder(files[0].parent.name):
        return read_single_file(files[0])
    parts = []
    for file in files:
        try:
            parts.append(read(Table.read(file, plan)))
        except UserError as error:
            if splits_by_file[file] != "test":
                raise
            others = ",".join(plan.relative_name(other) for other in files if other != file)
            raise UserError(f"{error} To do without it, give {join_flags([f'--files={others}'])}.") from None
        prefix_split_folder(parts[-1], file, plan)
    return merge_annotations(parts, list(splits_by_file.values()), plan)


def _read_official_files(
    splits_by_file: Mapping[Path, str | None], plan: Plan, read_table: TableReader
) -> Annotations:
    """Reads files that a well-known data set's own names have picked, without `choose_files`."""
    parts = [read_table(resolve_image_column(Table.read(file, plan))) for file in splits_by_file]
    return merge_annotations(parts, list(splits_by_file.values()), plan)


def _read_captions(path: Path, plan: Plan) -> Annotations:
    return read_tables(path, plan, caption_formats.read_caption_table, caption_formats.LIKELY_NAMES)


def _read_labels(path: Path, plan: Plan) -> Annotations:
    annotations = read_tables(path, plan, label_formats.read_label_table, label_formats.LIKELY_NAMES)
    label_formats.finish_labels(annotations, plan)
    return annotations


def _read_questions(path: Path, plan: Plan) -> Annotations:
    """Reads questions. For VQA v2, `path` is the folder or either file of a pair of questions and answers."""
    read_table = question_formats.read_question_table
    vqa_files = question_formats.find_vqa_files(path, plan)
    if len(vqa_files) > 1:
        annotations = _read_official_files(vqa_files, plan, read_table)
    else:
        annotations = read_tables(
            next(iter(vqa_files), path), plan, read_table, question_formats.LIKELY_NAMES
        )
    question_formats.finish_questions(annotations, plan)
    return annotations


def _read_conversations(path: Path, plan: Plan) -> Annotations:
    """Reads conversations or questions, with or without images. Failing that, it reads captions."""
    if plan.reads_pairs:
        return _read_questions(path, plan)
    trial = plan.make_trial()
    try:
        annotations = _read_questions(path, trial)
    except UserError as error:
        trial = plan.make_trial()
        try:
            annotations = read_caption_text_files(path, trial) or _read_captions(path, trial)
        except UserError:
            raise error from None
        question_formats.turn_captions_into_answers(annotations, trial)
    plan.adopt(trial)
    return annotations


def _read_memes(path: Path, plan: Plan) -> Annotations:
    if official_files := statement_formats.find_hateful_memes_files(path, plan):
        return _read_official_files(official_files, plan, statement_formats.read_meme_table)
    return read_tables(path, plan, statement_formats.read_meme_table, "meme|metadata")


def _read_relations(path: Path, plan: Plan) -> Annotations:
    return read_tables(path, plan, statement_formats.read_relation_table, "annotations")


# Each kind's readers, in the order in which they are tried. The last takes any path, or says why it can't.
READERS: dict[str, list[Reader]] = {
    "captions": [read_caption_text_files, _read_captions],
    "labels": [label_formats.read_voc, read_class_folders, _read_labels],
    "questions": [_read_questions],
    "conversations": [_read_conversations],
    "memes": [_read_memes],
    "relations": [_read_relations],
    "images": [read_images],
}
