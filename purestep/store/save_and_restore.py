"""Saves and restores one state, for a loop of your own."""

import os
from pathlib import Path

from purestep.core.averaging import new_average
from purestep.core.state import TrainState
from purestep.core.trees import clone, named_leaves
from purestep.runtime.process_group import ProcessGroup
from purestep.store.checkpoint_format import Manifest, read_checkpoint, write_checkpoint
from purestep.store.checkpoints import last_trained_stage, state_from_leaves
from purestep.store.run_folder import RunFolder
from purestep.store.state_templates import restore_into_
from purestep.utils.errors import require


def save(state: TrainState, path: str | Path) -> None:
    """Writes the whole state as a new folder, atomically and with checksums.

    Args:
        state: the state, on any device.
        path: the folder to make. It must not exist, since `save` overwrites nothing.

    Example:
        >>> import tempfile, torch, purestep
        >>> state = purestep.init_state(torch.nn.Linear(2, 1), purestep.adam(0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     purestep.save(state, f"{folder}/step_0")
    """
    folder = Path(path).expanduser()
    require(not os.path.lexists(folder), f"{folder} exists already. Give each checkpoint a path of its own.")
    write_checkpoint(folder, named_leaves(state), Manifest(int(state.step)))


def restore(template: TrainState, path: str | Path) -> TrainState:
    """Returns the state that `save` or a run has stored, bit for bit.

    Any early stopping, plateau or weight average comes along.

    Args:
        template: a state that gives the structure and the device, such as a new `init_state`. It is left as
            it is.
        path: a folder from `save`, or a run's `checkpoints/STAGE/STEP`.

    Raises:
        UserError: if the checkpoint is corrupt, or has other tensors than the template.

    Example:
        >>> import tempfile, torch, purestep
        >>> def new_state():
        ...     return purestep.init_state(torch.nn.Linear(2, 1), purestep.adam(0.1))
        >>> state = new_state()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     purestep.save(state, f"{folder}/step_0")
        ...     restored = purestep.restore(new_state(), f"{folder}/step_0")
        >>> torch.equal(restored.params["weight"], state.params["weight"])
        True
    """
    folder = Path(path).expanduser()
    require(folder.is_dir(), f"There is no checkpoint at {folder}.")
    require(
        not RunFolder(folder).is_run(),
        f"{folder} is a run. Give one of its checkpoints/STAGE/STEP, or call best_state.",
    )
    leaves, _ = read_checkpoint(folder)
    if template.controls is None:
        controls = state_from_leaves(leaves).controls
        if controls:
            if "average" in controls:
                controls["average"] = new_average(template)
            template = template.replace(controls=controls)
    return restore_into_(clone(template), leaves, ProcessGroup(template.device()), f"The checkpoint {folder}")


def best_state(run: str | Path, stage: str | None = None) -> TrainState:
    """Reads the state with the best validation score from a run, or its latest if nothing was validated.

    Args:
        run: the run's folder.
        stage: the stage's name. By default it is the last one that has a checkpoint.

    Returns:
        The state on the CPU, with any weight average in place of its weights, and without the optimizer's
        state.

    Example:
        >>> import tempfile, torch, purestep
        >>> def loss_fn(model, batch):
        ...     return model(batch).square().mean()
        >>> model, data = torch.nn.Linear(2, 1), torch.ones(8, 2)
        >>> with tempfile.TemporaryDirectory() as run:
        ...     _ = purestep.fit(model, loss_fn, purestep.adam(0.1), data, workdir=run, steps=2, batch_size=4)
        ...     best = purestep.best_state(run)
        >>> int(best.step), sorted(best.params)
        (2, ['bias', 'weight'])
    """
    checkpoints = last_trained_stage(RunFolder.open(run), stage)
    return checkpoints.read_model_state(checkpoints.best_step())
