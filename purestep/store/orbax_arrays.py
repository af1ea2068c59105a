"""Writes named arrays as an Orbax tree, and reads them back, under any path."""

import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from purestep.store import migrations
from purestep.utils.errors import require

logging.getLogger("absl").setLevel(logging.CRITICAL)  # Its failures reach us as exceptions.

_TREE = "state"


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the `arrays` into `folder`, and raises unless the tree then opens with every one in it."""
    import tensorstore

    with _plain_path(folder) as path, _make_checkpointer() as checkpointer:
        checkpointer.save(path / _TREE, dict(arrays))
        index = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path / _TREE}/"}}
        keys = set(tensorstore.KvStore.open(index).result().list().result())
    lost = [name for name in arrays if f"{name}/.zarray".encode() not in keys]
    require(not lost, f"Orbax has written a checkpoint under {folder.parent} that it can't open.")


def read_arrays(folder: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Returns the arrays in `folder`, which should be among `names`."""
    with _plain_path(folder) as path:
        arrays = migrations.read_unmerged_arrays(path / _TREE, names)
        if arrays is not None:
            return arrays
        with _make_checkpointer() as checkpointer:
            return checkpointer.restore(path / _TREE)


def read_array(folder: Path, name: str) -> np.ndarray:
    """Returns the one array with this `name` in `folder`, and reads none of the others."""
    import tensorstore

    with _plain_path(folder) as path:
        unmerged = migrations.read_unmerged_arrays(path / _TREE, [name])
        if unmerged is not None:
            return unmerged[name]
        store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path / _TREE}/"}, "path": name}
        return tensorstore.open({"driver": "zarr", "kvstore": store}).result().read().result()


@contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Gives a path to `folder` without special characters. Orbax reads a path as a glob and as a URL."""
    folder = folder.resolve()
    if re.fullmatch(r"[\w./=,+-]+", str(folder), re.ASCII):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoint")
        link.symlink_to(folder)
        yield link


def _make_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Here, since it brings jax along, which exports and reports don't need.

    # Without a copy, since a state that is being saved is never donated. Weights barely compress.
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False))
    )
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=handlers)
    )
