"""Finds the examples of val and test that a run, or a run that it comes from, has also trained on."""

import logging
from dataclasses import replace

from purestep.driver.run import Run
from purestep.store import lineage
from purestep.store.run_folder import Mark
from purestep.tasks.interface import Evaluation, Stage
from purestep.utils.errors import require

log = logging.getLogger("purestep")


def record_history(run: Run) -> None:
    """Once, while the run's parents are sure to be there. Every launch warns of what it has found."""
    folder, stages = run.folder, run.stages()
    if run.group.from_rank_0(lambda: not lineage.is_recorded(folder)):
        sources = {stage.name: stage.task.sources(run.setup(stage)) for stage in stages}
        examples = {stage.name: _digests_by_split(run, stage) for stage in stages}
        run.group.from_rank_0(
            lambda: lineage.history(folder, run.experiment.stages, sources, examples=examples).write(folder)
        )
    marks = run.group.from_rank_0(folder.marks)
    for stage in stages:
        for split in ("val", "test") if stage.validates() else ("test",):
            if mark := marks.get(stage.name, {}).get(split):
                _require_some_held_out(mark, split)
                if run.group.is_rank_0:
                    log.warning(f"The {split} scores of stage {stage.name} are {mark['note']}.")


def _digests_by_split(run: Run, stage: Stage) -> dict[str, lineage.Digests]:
    digests = {
        split: stage.task.example_digests(run.setup(stage), split) for split in ("train", "val", "test")
    }
    return {split: examples for split, examples in digests.items() if examples is not None}


def _require_some_held_out(mark: Mark, split: str) -> None:
    require(
        mark.get("scored") != 0,
        f"No example is left for a held-out score on the split {split!r}: {mark['note'].partition(': ')[2]}. "
        "Give other data, or score them all the same with Stage.score_trained=True.",
    )


def build_evaluation(run: Run, stage: Stage, model: object, split: str) -> Evaluation | None:
    """Returns the evaluation of the run's own split, whose scores leave out what a parent has trained on."""
    evaluation = stage.task.evaluation(run.setup(stage), model, split)
    if evaluation is None or "scored" not in run.folder.marks().get(stage.name, {}).get(split, {}):
        return evaluation
    parents = lineage.parents_of(lineage.lineages_of(run.folder)[stage.name])
    digests = stage.task.example_digests(run.setup(stage), split) or ()
    return replace(evaluation, scored=lineage.find_untrained(parents, digests))


def check_evaluation(
    run: Run, stage: Stage, evaluation: Evaluation, split: str, is_own_data: bool, is_unchanged: bool
) -> tuple[Evaluation, Mark | None]:
    """Like `build_evaluation`, for a split as it is read now, which may be of other data than the run's.

    Returns:
        The evaluation, and what to say beside its scores.
    """
    trained_on = run.group.from_rank_0(lambda: lineage.lineages_of(run.folder)[stage.name])
    is_trained = is_own_data and split in (*stage.train_on, "all")
    if not trained_on:  # The task gives no digests.
        trained = stage.train_on[0] if split == "all" else split
        return evaluation, {
            "note": f"not held out: this run trained on the {trained} split"
        } if is_trained else None
    setup = replace(run.setup(stage), source_splits=(split,))
    digests = stage.task.example_digests(setup, split)
    if digests is None:
        images = lineage.image_digests(stage.task.sources(setup), split)
        return evaluation, lineage.mark(trained_on, [[digest] for digest in images], split)

    avoided = {}
    if not (is_trained or stage.score_trained):
        avoided = trained_on
        if is_unchanged:  # as in the run itself
            avoided = lineage.parents_of(trained_on) if lineage.avoids_trained(stage, split) else {}
    mark = lineage.mark(trained_on, digests, split, avoided)
    if mark and "scored" in mark:
        _require_some_held_out(mark, split)
        evaluation = replace(evaluation, scored=lineage.find_untrained(avoided, digests))
    return evaluation, mark
