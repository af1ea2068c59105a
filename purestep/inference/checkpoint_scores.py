"""Scores a run's checkpoint on a split, and writes its predictions."""

import json
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from purestep.config.idle_bindings import list_command_line_bindings
from purestep.driver.leaked_examples import check_evaluation
from purestep.driver.run import Run
from purestep.inference.trained_model import TrainedModel
from purestep.runtime import environment
from purestep.store.definition import Definition, compare_definitions, has_same_examples
from purestep.store.output_files import require_free, write_output
from purestep.store.run_folder import Mark, RunFolder, encode_predictions
from purestep.task import Evaluation, Record, Scores
from purestep.utils.errors import UserError, require
from purestep.utils.hashing import crc32
from purestep.utils.os_errors import READ_ONLY, error_number
from purestep.utils.writing import WriteError

log = logging.getLogger("purestep")

_NAME_OF_A_RUNS_PREDICTIONS = re.compile(r".+_\d+_(val|test)\.(json|csv)")


@dataclass(frozen=True)
class CheckpointScores:
    """The result of an evaluation. These are the fields of `purestep evaluate --json`.

    Attributes:
        stage: the checkpoint's stage.
        step: the checkpoint's step.
        split: the split that was scored.
        examples: how many examples the scores are of.
        scores: each score by its name.
        intervals: if texts are sampled or rewarded, the 95% intervals of the main scores, as [low, high].
        predictions: the file with the predictions, or None if none was written.
        not_held_out: why the scores may not be held out, or None if they are.
        idle_bindings: the names of the bindings that had no effect.
        changes: a phrase for each way in which the run's own data or scores have changed since it trained.
    """

    stage: str
    step: int
    split: str
    examples: int
    scores: Scores
    intervals: dict[str, list[float]]
    predictions: str | None
    not_held_out: Mark | None
    idle_bindings: list[str]
    changes: list[str]


def score_checkpoint(trained: TrainedModel, split: str | None, out: Path | None) -> CheckpointScores:
    """Scores a split, and writes the predictions.

    Args:
        trained: the checkpoint, opened with the data to score.
        split: "train", "val", "test" or "all". By default it is test or else val of the run's own data, and
            all of other data.
        out: the file for the predictions. By default it lies in the run folder, where the predictions for
            other data or settings than the run's get a name of their own.
    """
    run, stage, _, state = trained
    step = int(state.step)
    bindings = list_command_line_bindings(run.config)
    is_runs_data, changes = _compare_data(run)
    is_data_unchanged = is_runs_data and not changes
    if not split and not is_runs_data:
        split = "all"  # The held-out images of data that the run never saw would be an arbitrary tenth of it.

    split, evaluation = choose_evaluation(trained, split)
    evaluation, mark = check_evaluation(run, stage, evaluation, split, is_runs_data, is_data_unchanged)
    file = run.folder.predictions_file(stage.name, step, split, evaluation.file_format)
    if out:
        require_safe_to_write(run, out, file if is_data_unchanged and not bindings else None)
    result = run.evaluate(stage, evaluation, state)

    idle_bindings = trained.warn_of_idle_bindings(is_prediction=False)
    has_other_settings = len(idle_bindings) < len(bindings)
    if is_data_unchanged and not has_other_settings:
        changes = run.group.from_rank_0(
            lambda: _compare_with_record(trained, split, result.scores, file, result.records)
        )
    if changes or not is_runs_data or has_other_settings:
        variant = run.info.data, [(str(binding.key), binding.value) for binding in bindings], changes
        file = file.with_stem(f"{file.stem}_{crc32(ascii(variant).encode()):08x}")
        if out:
            require_safe_to_write(run, out, file)
    written_file = run.group.from_rank_0(lambda: _write_predictions(run.folder, file, out, result.records))
    examples = len(evaluation.scored_examples())
    intervals = compute_intervals(evaluation, result.records)
    return CheckpointScores(
        stage.name,
        step,
        split,
        examples,
        result.scores,
        intervals,
        written_file,
        mark,
        idle_bindings,
        changes,
    )


def compute_intervals(evaluation: Evaluation, records: list[Record]) -> dict[str, list[float]]:
    """Returns the intervals of an `evaluation` for all its `records`, if it gives any."""
    if evaluation.intervals is None:
        return {}
    return evaluation.intervals([records[index] for index in evaluation.scored_examples()])


def choose_evaluation(trained: TrainedModel, split: str | None) -> tuple[str, Evaluation]:
    """Returns a split with the `trained` model's evaluation: that `split`, or else test or val."""
    run, stage, model, _ = trained
    candidates = [split] if split else ["test", "val"]
    for candidate in candidates:
        evaluation = stage.task.evaluation(run.setup(stage), model, candidate)
        if evaluation:
            return candidate, evaluation
    data = run.info.data or "the built-in data"
    raise UserError(f"The {candidates[-1]} split of {data} is empty. Try another --split.")


def _compare_data(run: Run) -> tuple[bool, list[str]]:
    """Returns whether the data is the run's own, wherever it lies now, and if so how it has changed."""
    stored = Definition.read(run.folder, is_tolerant=True)
    sources = {}
    with suppress(UserError):  # Other data may have nothing to train on.
        sources = dict(run.collect_sources())
    present = run.define_with(sources)
    changes = list(compare_definitions(stored, present).data.values())
    if run.info.data == run.folder.info().data:
        return True, changes
    # A task without sources is known only by the digests of its files.
    shares_a_file = bool(stored.provenance.inputs.items() & present.provenance.inputs.items())
    has_same_files = not sources and shares_a_file and not changes
    if not (has_same_examples(stored.sources or {}, sources) or has_same_files):
        return False, []
    log.info(f"{run.info.data} holds the run's own data, so it keeps its splits.")
    return True, changes


def _compare_with_record(
    trained: TrainedModel, split: str, scores: Scores, file: Path, records: list[Record]
) -> list[str]:
    """Returns how an evaluation differs from the run's own of the same step, though no digest has changed."""
    run, stage, _, state = trained
    recorded = run.folder.stored_results().get(stage.name, {}).get("best" if split == "val" else split) or {}
    differences = []
    if recorded.get("step") == int(state.step):
        tolerance = environment.rounding_error(stage.precision, [*run.info.environments, run.environment()])
        for name, recorded_score in recorded["scores"].items():
            if not math.isclose(recorded_score, scores.get(name, recorded_score), rel_tol=tolerance):
                differences.append(f"the run recorded a {name} of {recorded_score:.6g}")
    is_intact = file.exists() and not run.folder.checksums.find_fault(run.folder.name_of(file))
    if is_intact and not _has_same_predictions(file, records):
        differences.append(f"the predictions differ from those in {file.name}")
    return differences


def _has_same_predictions(file: Path, records: list[Record]) -> bool:
    """Returns whether the records are those in the file, in as many of their fields as that has."""
    content = file.read_bytes()
    columns = _read_columns(content)
    if content == encode_predictions(file, records):
        return True
    if isinstance(columns, list):
        records = [{name: value for name, value in record.items() if name in columns} for record in records]
    return content == encode_predictions(file, records)


def require_safe_to_write(run: Run, out: Path, usual_file: Path | None) -> None:
    """Refuses an `out` that is an input of the `run`, or a run's predictions but the `usual_file`."""
    trained_data = run.folder.info().data if run.folder.is_run() else None
    inputs = [Path(data) for data in (run.info.data, trained_data) if data]
    for plan in run.readings:
        path = Path(plan["path"])
        folder = path if path.is_dir() else path.parent
        inputs += [folder / name for name in plan["files"]]
    require_free(out, inputs)
    target = out.resolve()
    if usual_file and usual_file.resolve() == target:
        return
    lies_in_a_run = target.parent.name == "predictions" and RunFolder(target.parent.parent).is_run()
    require(
        not (lies_in_a_run and _NAME_OF_A_RUNS_PREDICTIONS.fullmatch(target.name)),
        f"--out: {out} is a file of {target.parent.parent}. Choose another name.",
    )


def _write_predictions(folder: RunFolder, file: Path, out: Path | None, records: list[Record]) -> str | None:
    """Writes to `out`, or else to the run's `file`. Returns the path, or None if the run is read-only."""
    if out and out.resolve() != file.resolve():
        return write_predictions_to(out, records)
    try:
        folder.write_predictions(file, records)
    except WriteError as error:
        if error_number(error) not in READ_ONLY:
            raise
        log.warning(
            f"{folder.path} is read-only, so the predictions aren't written. To keep them, give --out."
        )
        return None
    return str(out or file)


def write_predictions_to(out: Path, records: list[Record]) -> str:
    """Writes the `records` to the user's file `out`, and returns its path. It replaces only predictions."""
    content = encode_predictions(out, records)
    write_output(out, content, "evaluate", lambda earlier: _read_columns(earlier) == _read_columns(content))
    return str(out)


def _read_columns(content: bytes) -> object:
    """Returns the keys of the first record if the content is JSON, and otherwise its first line."""
    try:
        return list(json.loads(content)[0].keys())
    except (ValueError, LookupError, TypeError, AttributeError):
        return content.partition(b"\n")[0]
