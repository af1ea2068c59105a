"""Saves and restores one state, for a loop of your own."""

import os
from pathlib import Path

from purestep.core.averaging import new_average
from purestep.core.state import TrainState
from purestep.core.trees import clone, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.store import checkpoint_format
from purestep.store.checkpoints import last_trained_stage, state_in
from purestep.store.restoring import restore_into_
from purestep.store.run_folder import RunFolder
from purestep.utils.errors import require


def save(state: TrainState, path: str | Path) -> None:
    """Writes the whole state atomically, with checksums, as a new folder. It overwrites nothing."""
    folder = Path(path).expanduser()
    require(not os.path.lexists(folder), f"{folder} exists already. Give each checkpoint a path of its own.")
    checkpoint_format.write(folder, named_leaves(state), checkpoint_format.Manifest(int(state.step)))


def best_state(run: str | Path, stage: str | None = None) -> TrainState:
    """Reads the state with the best validation score from a run, or its latest if nothing was validated.

    It is on the CPU, has any weight average in place of its weights, and lacks the optimizer's state. By
    default it is that of the last stage.
    """
    checkpoints = last_trained_stage(RunFolder.existing(run), stage)
    return state_in(checkpoints.read(checkpoints.best_step())[0]).averaged()


def restore(template: TrainState, path: str | Path) -> TrainState:
    """The state that `save` or a run has stored at `path`, bit for bit.

    `template`, such as a new `init_state`, gives its structure and device, and is left as it is.
    Any early stopping, plateau or weight average comes along.
    """
    folder = Path(path).expanduser()
    require(folder.is_dir(), f"There is no checkpoint at {folder}.")
    require(
        not RunFolder(folder).is_run(),
        f"{folder} is a run. Give one of its checkpoints/STAGE/STEP, or call best_state.",
    )
    leaves, _ = checkpoint_format.read(folder)
    if template.controls is None and (controls := state_in(leaves).controls):
        if "average" in controls:
            controls["average"] = new_average(template)
        template = template.replace(controls=controls)
    return restore_into_(clone(template), leaves, ProcessGroup(template.device()), f"The checkpoint {folder}")
