"""Finds the scores of a run whose images it, or a run that it comes from, has also trained on."""

import logging
from dataclasses import replace

from purestep.driver.run import Run
from purestep.store import lineage
from purestep.store.run_folder import Mark
from purestep.tasks.interface import Stage

log = logging.getLogger("purestep")


def record_history(run: Run) -> None:
    """Once, while the run's parents are sure to be there. Every launch warns of what it has found."""
    folder, stages = run.folder, run.stages()
    if run.group.from_rank_0(lambda: not lineage.is_recorded(folder)):
        sources = {stage.name: stage.task.sources(run.setup(stage)) for stage in stages}
        run.group.from_rank_0(lambda: lineage.history(folder, run.experiment.stages, sources).write(folder))
    marks = folder.marks() if run.group.is_rank_0 else {}
    for stage in stages:
        for split in ("val", "test") if stage.validates() else ("test",):
            if found := marks.get(stage.name, {}).get(split):
                log.warning(f"The {split} scores of stage {stage.name} are {found['note']}.")


def mark_for(run: Run, stage: Stage, split: str, is_own_data: bool) -> Mark | None:
    """For a score on the split as it is read now, which may be of other data than the run's."""
    trained_on = run.group.from_rank_0(lambda: lineage.lineages_of(run.folder)[stage.name])
    if not trained_on:  # The task has no images, or doesn't give their digests.
        is_trained = split in (*stage.train_on, "all") and is_own_data
        trained = stage.train_on[0] if split == "all" else split
        return {"note": f"not held out: this run trained on the {trained} split"} if is_trained else None
    sources = stage.task.sources(replace(run.setup(stage), source_splits=(split,)))
    return lineage.mark(trained_on, lineage.image_digests(sources, split), split)
