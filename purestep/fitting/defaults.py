"""Fills in what a call of `fit` or `tune` leaves open: from torch, or from the run that it goes on from."""

import ast
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from purestep.core.keys import get_manual_seed
from purestep.driver.gpu_defaults import choose_eval_batch_size
from purestep.store.definition import Definition
from purestep.store.run_folder import RunFolder

_SEED = "Experiment.seed"


class DefaultOptions(NamedTuple):
    """Values for the options that a call of `fit` leaves open.

    Attributes:
        recorded: those that the run records as if the call had set them.
        implied: those that it only uses.
    """

    recorded: dict[str, Any]
    implied: dict[str, Any]


def find_base_run(workdir: Path, fork_from: Path | None) -> RunFolder | None:
    """Returns the run in `workdir` if that has trained, or else the one in `fork_from`, or else None."""
    for path in (workdir, fork_from):
        if path:
            folder = RunFolder(path.expanduser())
            if folder.is_run() and folder.has_trained():
                return folder
    return None


def choose_seed(workdir: Path, fork_from: Path | None, follows_torch: bool = True) -> int:
    """Returns the seed of a call that gives none: torch's for a new run, and otherwise the stored one.

    Args:
        workdir: the call's run folder.
        fork_from: the run that the call forks. A fork always keeps the stored seed.
        follows_torch: whether a stored run too gets the seed that the program has set. A study of three seeds
            in one folder is then refused, and doesn't get its first run three times.
    """
    base = find_base_run(workdir, fork_from)
    if base is None:
        return torch.initial_seed() % 2**63
    is_fork = base.path != workdir.expanduser() or base.info().origin is not None
    if follows_torch and not is_fork and _SEED in base.settings():
        programs_seed = get_manual_seed()
        if programs_seed is not None:
            return programs_seed
    return _read_setting(base, _SEED) or 0


def fill_in_options(
    keywords: Collection[str], workdir: Path, fork_from: Path | None, follows_torch: bool
) -> DefaultOptions:
    """Returns values for `seed` and `eval_every`.

    Args:
        keywords: the names of the options that the call has set.
        workdir: the call's run folder.
        fork_from: the run that the call forks.
        follows_torch: as for `choose_seed`.
    """
    resumed_run = find_base_run(workdir, None)
    recorded = {}
    implied = {"eval_every": _read_setting(resumed_run, "Stage.eval_every") if resumed_run else None}
    if "seed" not in keywords:
        seed = choose_seed(workdir, fork_from, follows_torch)
        if resumed_run and _SEED not in resumed_run.settings():
            implied["seed"] = seed
        else:
            recorded["seed"] = seed
    return DefaultOptions(recorded, implied)


def fill_in_eval_batch_size(
    workdir: Path, fork_from: Path | None, batch_size: int, shards: int, device: torch.device
) -> dict[str, int]:
    """Returns the option `eval_batch_size`: the stored run's, or on a GPU one that fits, or else nothing.

    Args:
        workdir: the call's run folder.
        fork_from: the run that the call forks.
        batch_size: the examples in a training step.
        shards: how many shards those are cut into.
        device: the device that the run trains on.
    """
    base = find_base_run(workdir, fork_from)
    if base:
        size = _read_setting(base, "Stage.eval_batch_size")
        return {"eval_batch_size": size} if size else {}
    # Other values are refused later, with a better message.
    are_valid = all(isinstance(number, int) and number > 0 for number in (batch_size, shards))
    if device.type == "cuda" and are_valid:
        return {"eval_batch_size": choose_eval_batch_size(batch_size, shards)}
    return {}


def _read_setting(run: RunFolder, name: str) -> Any:
    """Returns the value that a plain setting, such as "Experiment.seed", has in the run, or None."""
    definition = Definition.read(run, with_sources=False, is_tolerant=True)
    text = definition.provenance.effective.get(name) or definition.settings.get(name)
    return None if text is None else ast.literal_eval(text)
