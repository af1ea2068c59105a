"""Vision-language training in PyTorch, written the JAX way.

Names load on first use, so that the command line answers `--help` without importing torch.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purestep.api import *  # noqa: F403

__version__ = "0.2.0"
# Raise it with the first change after a release that moves any bit of any run.
ARITHMETIC_VERSION = 2

# cuBLAS reads this at its first product, and the size of its workspace may change bits. Once CUDA has started
# it may be too late, and then a run must record that it is unset.
if "torch.cuda" not in sys.modules or not sys.modules["torch.cuda"].is_initialized():
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

# These bring the driver along, or its store, so `from purestep import *` leaves them out.
_DRIVER = {
    "best_state": "purestep.store.save_and_restore",
    "fit": "purestep.fitting.fit",
    "load": "purestep.inference.load",
    "past_step": "purestep.replay.past_step",
    "restore": "purestep.store.save_and_restore",
    "save": "purestep.store.save_and_restore",
    "tune": "purestep.tuning.tune",
}


def __getattr__(name: str) -> Any:
    if name in _DRIVER:
        return getattr(importlib.import_module(_DRIVER[name]), name)
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("purestep.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'purestep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_DRIVER]
