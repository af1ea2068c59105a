"""Scores a run's checkpoint on a split, and writes its predictions."""

import json
import logging
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from purestep.base.errors import UserError, require, some
from purestep.base.os_errors import READ_ONLY, error_number
from purestep.base.writing import WriteError
from purestep.driver.held_out import mark_for
from purestep.driver.run import Run
from purestep.inference.trained import idle_bindings, load_checkpoint
from purestep.store.outputs import require_free, write_output
from purestep.store.run_folder import Mark, RunFolder, predictions_bytes
from purestep.store.sources import changed_sources, has_same_examples
from purestep.tasks.interface import Record, Scores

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


def score_checkpoint(
    run: Run,
    stage_name: str | None,
    step: int | None,
    split: str | None,
    out: Path | None,
    variant: str | None,
) -> Scored:
    """By default: the last stage's best checkpoint, on the test split or, without one, on val.

    A `variant` stands for other data or settings than the run's, whose predictions get a file of their own.
    """
    run, stage, model, state = load_checkpoint(run, stage_name, step)
    step, (is_own_data, is_unchanged) = int(state.step), _compared_data(run)
    # Held-out images of data that the run never saw would be an arbitrary tenth of it.
    split = split or (None if is_own_data else "all")
    with run.overrides.watched():
        for name in [split] if split else ["test", "val"]:
            if evaluation := stage.task.evaluation(run.setup(stage), model, name):
                break
        else:
            data = run.info.data or "the built-in data"
            raise UserError(f"The {split or 'val'} split of {data} is empty. Try another --split.")
        file = run.folder.predictions_file(stage.name, step, name, evaluation.file_format)
        if out:
            _require_free(run, out, file if is_unchanged and not run.overrides.given else None)
        evaluated = run.evaluate(stage, evaluation, state)
    idle = idle_bindings(run, stage, "an evaluation")
    if variant and not (is_unchanged and len(idle) == len(run.overrides.given)):
        file = file.with_stem(f"{file.stem}_{zlib.crc32(ascii(variant).encode()):08x}")
    written = run.group.from_rank_0(lambda: _write(run.folder, file, out, evaluated.records))
    mark = mark_for(run, stage, name, is_own_data)
    return Scored(stage.name, step, name, evaluation.size, evaluated.scores, written, mark, idle)


def _compared_data(run: Run) -> tuple[bool, bool]:
    """Whether the data has the run's own examples, wherever it lies now, and also their annotations."""
    if run.info.data == run.folder.info().data:
        return True, True
    stored, current = run.folder.sources(), {}
    with suppress(UserError):  # Other data may have nothing to train on.
        current = dict(run.sources())
    if not has_same_examples(stored, current):
        return False, False
    log.info(f"{run.info.data} holds the run's own data, so it keeps its splits.")
    if changes := changed_sources(stored, current):
        log.warning(f"Since the run, {some(list(changes.values()))}.")
    return True, not changes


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
