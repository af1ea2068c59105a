"""Scores a run's checkpoint on a split, and writes its predictions."""

import json
import logging
import math
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from purestep.driver.held_out import check_evaluation
from purestep.driver.run import Run
from purestep.inference.trained_model import Trained, idle_bindings
from purestep.runtime import environment
from purestep.store.definition import Definition, compare, has_same_examples
from purestep.store.outputs import require_free, write_output
from purestep.store.run_folder import Mark, RunFolder, predictions_bytes
from purestep.tasks.interface import Record, Scores
from purestep.utils.errors import UserError, require
from purestep.utils.os_errors import READ_ONLY, error_number
from purestep.utils.writing import WriteError

log = logging.getLogger("purestep")

_OWN_PREDICTIONS = re.compile(r".+_\d+_(val|test)\.(json|csv)")


@dataclass(frozen=True)
class Scored:
    stage: str
    step: int
    split: str
    examples: int
    scores: Scores
    predictions: str | None  # None if the run is read-only
    not_held_out: Mark | None = None
    idle_bindings: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # how the run's own data or scores have changed since


def score_checkpoint(source: Trained, split: str | None, out: Path | None) -> Scored:
    """Scores a split: by default test or, without one, val.

    The predictions for other data or settings than the run's get a file of their own.
    """
    run, stage, model, state = source
    step, (is_own_data, changes) = int(state.step), _compare_data(run)
    is_unchanged = is_own_data and not changes
    # Held-out images of data that the run never saw would be an arbitrary tenth of it.
    split = split or (None if is_own_data else "all")
    with run.overrides.watched():
        for name in [split] if split else ["test", "val"]:
            if evaluation := stage.task.evaluation(run.setup(stage), model, name):
                break
        else:
            data = run.info.data or "the built-in data"
            raise UserError(f"The {split or 'val'} split of {data} is empty. Try another --split.")
        evaluation, mark = check_evaluation(run, stage, evaluation, name, is_own_data, is_unchanged)
        file = run.folder.predictions_file(stage.name, step, name, evaluation.file_format)
        if out:
            _require_free(run, out, file if is_unchanged and not run.overrides.given else None)
        evaluated = run.evaluate(stage, evaluation, state)
    idle = idle_bindings(run, stage, "an evaluation")
    if is_unchanged and len(idle) == len(run.overrides.given):
        content = predictions_bytes(file, evaluated.records)
        changes = run.group.from_rank_0(
            lambda: _compare_with_record(source, name, evaluated.scores, file, content)
        )
    if changes or not is_own_data or len(idle) < len(run.overrides.given):
        variant = run.info.data, [(str(x.key), x.value) for x in run.overrides.given], changes
        file = file.with_stem(f"{file.stem}_{zlib.crc32(ascii(variant).encode()):08x}")
        if out:
            _require_free(run, out, file)
    written = run.group.from_rank_0(lambda: _write(run.folder, file, out, evaluated.records))
    examples = len(evaluation.scored_examples())
    return Scored(stage.name, step, name, examples, evaluated.scores, written, mark, idle, changes)


def _compare_data(run: Run) -> tuple[bool, list[str]]:
    """Returns whether the data is the run's own, wherever it lies now, and if so how it has changed."""
    stored, sources = Definition.read(run.folder, is_tolerant=True), {}
    with suppress(UserError):  # Other data may have nothing to train on.
        sources = dict(run.sources())
    now = run.define_with(sources)
    changes = list(compare(stored, now).data.values())
    if run.info.data == run.folder.info().data:
        return True, changes
    has_same_files = bool(stored.provenance.inputs.items() & now.provenance.inputs.items()) and not sources
    if not (has_same_examples(stored.sources or {}, sources) or (has_same_files and not changes)):
        return False, []
    log.info(f"{run.info.data} holds the run's own data, so it keeps its splits.")
    return True, changes


def _compare_with_record(
    source: Trained, split: str, scores: Scores, file: Path, content: bytes
) -> list[str]:
    """Returns how an evaluation differs from the run's own of the same step, though no digest has changed."""
    run, stage, _, state = source
    recorded = run.folder.stored_results().get(stage.name, {}).get("best" if split == "val" else split) or {}
    differences = []
    if recorded.get("step") == int(state.step):
        tolerance = environment.rounding_error(stage.precision, [*run.info.environments, run.environment()])
        differences += [
            f"the run recorded a {name} of {score:.6g}"
            for name, score in recorded["scores"].items()
            if not math.isclose(score, scores.get(name, score), rel_tol=tolerance)
        ]
    is_intact = file.exists() and not run.folder.checksums.fault(run.folder.name_of(file))
    if is_intact and file.read_bytes() != content:
        differences.append(f"the predictions differ from those in {file.name}")
    return differences


def _require_free(run: Run, out: Path, usual: Path | None) -> None:
    inputs = [Path(data) for data in (run.info.data, run.folder.info().data) if data]
    for plan in run.readings:
        path = Path(plan["path"])
        inputs += [(path if path.is_dir() else path.parent) / name for name in plan["files"]]
    require_free(out, inputs)
    target = out.resolve()
    is_a_runs = target.parent.name == "predictions" and RunFolder(target.parent.parent).is_run()
    require(
        not (is_a_runs and _OWN_PREDICTIONS.fullmatch(target.name)) or (usual and usual.resolve() == target),
        f"--out: {out} is a file of {target.parent.parent}. Choose another name.",
    )


def _write(folder: RunFolder, file: Path, out: Path | None, records: list[Record]) -> str | None:
    if out and out.resolve() != file.resolve():
        content = predictions_bytes(out, records)
        write_output(out, content, "evaluate", lambda earlier: _columns(earlier) == _columns(content))
        return str(out)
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


def _columns(content: bytes) -> object:
    """The keys of the first record in JSON, or else the first line."""
    try:
        return list(json.loads(content)[0].keys())
    except (ValueError, LookupError, TypeError, AttributeError):
        return content.partition(b"\n")[0]
