"""What a call from Python leaves open, and so takes from torch or from the run that it goes on from."""

import ast
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from purestep.core.keys import chosen_seed
from purestep.driver.gpu_defaults import choose_eval_batch_size
from purestep.store.definition import Definition
from purestep.store.run_folder import RunFolder


def find_base(workdir: Path, fork_from: Path | None) -> RunFolder | None:
    """Returns the run that is resumed, or else the one that is forked, if there is either."""
    folders = [RunFolder(path.expanduser()) for path in (workdir, fork_from) if path]
    return next((folder for folder in folders if folder.is_run() and folder.has_trained()), None)


def read_setting(base: RunFolder, name: str) -> Any:
    """Returns the value that a plain setting, such as "Experiment.seed", has in the run, or None."""
    stored = Definition.read(base, with_sources=False, is_tolerant=True)
    text = stored.provenance.effective.get(name) or stored.settings.get(name)
    return None if text is None else ast.literal_eval(text)


def choose_seed(workdir: Path, fork_from: Path | None, follows_torch: bool = True) -> int:
    """Returns the seed of a call that gives none: torch's for a new run, and otherwise the stored one.

    If it `follows_torch`, a stored run also gets the seed that the program has set. A study of seeds in one
    folder is then refused, and doesn't get its first run three times. A fork keeps the stored seed.
    """
    base = find_base(workdir, fork_from)
    if base is None:
        return torch.initial_seed() % 2**63
    is_fork = base.path != workdir.expanduser() or base.info().origin is not None
    chosen = chosen_seed() if follows_torch and not is_fork and "Experiment.seed" in base.settings() else None
    return chosen if chosen is not None else read_setting(base, "Experiment.seed") or 0


def fill_in_options(
    given: Collection[str], workdir: Path, fork_from: Path | None, follows_torch: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that the call leaves open: those that the run records as set, and the others."""
    base = find_base(workdir, fork_from)
    is_resumed = base is not None and base.path == workdir.expanduser()
    implied = {"eval_every": read_setting(base, "Stage.eval_every") if base and is_resumed else None}
    if "seed" in given:
        return {}, implied
    seed = {"seed": choose_seed(workdir, fork_from, follows_torch)}
    if base and is_resumed and "Experiment.seed" not in base.settings():
        return {}, implied | seed
    return seed, implied


def fill_in_eval_batch_size(
    workdir: Path, fork_from: Path | None, batch_size: int, shards: int, device: torch.device
) -> dict[str, int]:
    """Returns that option for a call that leaves it open: the stored run's, or on a GPU one that fits."""
    if base := find_base(workdir, fork_from):
        size = read_setting(base, "Stage.eval_batch_size")
        return {"eval_batch_size": size} if size else {}
    are_numbers = all(isinstance(x, int) and x > 0 for x in (batch_size, shards))  # Others are refused later.
    if device.type == "cuda" and are_numbers:
        return {"eval_batch_size": choose_eval_batch_size(batch_size, shards)}
    return {}
