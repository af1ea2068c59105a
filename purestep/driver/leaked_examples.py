"""Finds the examples of val and test that a run, or a run that it comes from, has also trained on."""

import logging
from dataclasses import replace

from purestep.driver.run import Run
from purestep.stage import Stage
from purestep.store import lineage
from purestep.store.run_folder import Mark
from purestep.task import Evaluation
from purestep.utils.errors import UserError

log = logging.getLogger("purestep")


def record_history(run: Run) -> None:
    """Records what `run` and its parents have trained on, and warns of scores that aren't held out.

    It records only once, while the parents are sure to be there. Every launch gives the warnings.
    """
    folder, stages = run.folder, run.stages()
    if not run.group.from_rank_0(lambda: lineage.is_recorded(folder)):
        sources = {stage.name: stage.task.sources(run.setup(stage)) for stage in stages}
        examples = {stage.name: _digest_splits(run, stage) for stage in stages}
        run.group.from_rank_0(
            lambda: lineage.make_history(folder, run.experiment.stages, sources, examples=examples).write(
                folder
            )
        )
    marks = run.group.from_rank_0(folder.marks)
    for stage in stages:
        scored_splits = ["val", "test"] if stage.validates() else ["test"]
        for split in scored_splits:
            if mark := marks.get(stage.name, {}).get(split):
                _require_some_held_out(mark, split)
                if run.group.is_rank_0:
                    log.warning(f"The {split} scores of stage {stage.name} are {mark['note']}.")


def _digest_splits(run: Run, stage: Stage) -> dict[str, lineage.Digests]:
    """Returns the digests of each split's examples, as far as the task gives them."""
    digests_by_split = {}
    for split in ("train", "val", "test"):
        digests = stage.task.example_digests(run.setup(stage), split)
        if digests is not None:
            digests_by_split[split] = digests
    return digests_by_split


def _require_some_held_out(mark: Mark, split: str) -> None:
    if mark.get("scored") == 0:
        overlap = lineage.describe_overlap(mark, split)
        raise UserError(
            f"No example is left for a held-out score on the split {split!r}: {overlap}. "
            "Give other data, or score them all the same with Stage.score_trained=True."
        )


def build_evaluation(run: Run, stage: Stage, model: object, split: str) -> Evaluation | None:
    """Returns the evaluation of the run's own split, whose scores leave out what a parent has trained on.

    Args:
        run: an open run.
        stage: one of its stages.
        model: that stage's model.
        split: "val" or "test". The result is None if the data has no such split.
    """
    evaluation = stage.task.evaluation(run.setup(stage), model, split)
    if evaluation is None:
        return None
    mark = run.folder.marks().get(stage.name, {}).get(split, {})
    if "scored" not in mark:
        return evaluation
    parents = lineage.parents_of(lineage.lineages_of(run.folder)[stage.name])
    digests = stage.task.example_digests(run.setup(stage), split) or ()
    return replace(evaluation, scored=lineage.find_untrained(parents, digests))


def check_evaluation(
    run: Run, stage: Stage, evaluation: Evaluation, split: str, is_own_data: bool, is_unchanged: bool
) -> tuple[Evaluation, Mark | None]:
    """Compares a split as it is read now, which may be of other data, with what the run has trained on.

    Args:
        run: an open run.
        stage: one of its stages.
        evaluation: the task's evaluation of the split.
        split: "train", "val", "test" or "all".
        is_own_data: whether the data is that of the run, perhaps with edits.
        is_unchanged: whether the data is exactly as the run had it.

    Returns:
        The evaluation, whose scores may leave out examples that were trained on, and what to say beside them.
    """
    trained_on = run.group.from_rank_0(lambda: lineage.lineages_of(run.folder)[stage.name])
    is_trained_split = is_own_data and split in (*stage.train_on, "all")
    if not trained_on:  # The task gives no digests.
        if not is_trained_split:
            return evaluation, None
        trained_split = stage.train_on[0] if split == "all" else split
        return evaluation, {"note": f"not held out: this run trained on the {trained_split} split"}

    setup = replace(run.setup(stage), source_splits=(split,))
    digests = stage.task.example_digests(setup, split)
    if digests is None:
        images = lineage.image_digests(stage.task.sources(setup), split)
        return evaluation, lineage.make_mark(trained_on, [[digest] for digest in images], split)

    if is_trained_split or stage.score_trained:
        avoided = {}
    elif not is_unchanged:
        avoided = trained_on
    elif lineage.avoids_trained(stage, split):  # The scores are then those of the run itself.
        avoided = lineage.parents_of(trained_on)
    else:
        avoided = {}
    mark = lineage.make_mark(trained_on, digests, split, avoided)
    if mark and "scored" in mark:
        _require_some_held_out(mark, split)
        evaluation = replace(evaluation, scored=lineage.find_untrained(avoided, digests))
    return evaluation, mark
