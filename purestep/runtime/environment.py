"""Sets torch up for repeatable results, and describes the machine and the software for the record.

An *environment* is such a description: a dictionary of texts, as `describe` returns it.
"""

import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from purestep import ARITHMETIC_VERSION, __version__
from purestep.core.memory import explain_lack_of_memory
from purestep.utils.errors import UserError
from purestep.utils.hashing import hash_parts

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = (
    "torch", "torchvision", "numpy", "pillow", "sentencepiece", "timm", "transformers", "peft", "tokenizers",
)  # fmt: skip
_CUDA_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")
_CUDA_SWITCHES = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
OTHER_PROCESSES = "other processes"  # the entry that says how they differ from the first, if they do
_LABELS = ("purestep", "commit")  # These tell what to install. The "arithmetic" tells whether it matters.


def prepare(threads: int, deterministic: bool) -> None:
    """Gives torch a run's number of `threads`, and its `deterministic` algorithms or its fastest ones."""
    torch.set_num_threads(threads)
    # Unlike set_deterministic_debug_mode, this also keeps Inductor from choosing kernels by timing them.
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic


@contextmanager
def preserve_torch_settings() -> Iterator[None]:
    """Puts back, after a `with` block, what `prepare` changes in torch."""
    fill: Any = torch.utils.deterministic
    threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    is_filling = fill.fill_uninitialized_memory
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        fill.fill_uninitialized_memory = is_filling
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def explain_torch_errors() -> Iterator[None]:
    """Turns a lack of memory that nothing has explained, or of a deterministic kernel, into a `UserError`."""
    try:
        with explain_lack_of_memory("the model and its inputs", "Make one of them smaller."):
            yield
    except RuntimeError as error:
        operation, phrase, _ = str(error).partition(" does not have a deterministic implementation")
        if not phrase:
            raise
        raise UserError(
            f"The operation {operation} has no deterministic algorithm. Replace it, or give up exact "
            "replay with Experiment.deterministic=False."
        ) from None


def describe(device: torch.device) -> dict[str, str]:
    """Returns whatever can change the bits of a result on `device`, apart from the run's own settings."""
    hardware = {
        "cpu": f"{_read_processor_name()} ({torch.backends.cpu.get_cpu_capability()})",
        "device": "cpu",
    }
    if device.type == "cuda":
        hardware["device"] = torch.cuda.get_device_name(device)
        hardware["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return hardware | describe_rounding(device) | _describe_software()


def describe_rounding(device: torch.device) -> dict[str, str]:
    """Returns the switches that change how `device` rounds products, such as TF32. An import may set them."""
    backends: Any = torch.backends
    if device.type != "cuda":
        kinds = {"matmul": backends.mkldnn.matmul, "conv": backends.mkldnn.conv, "rnn": backends.mkldnn.rnn}
        return _describe_float32(kinds)
    matmul = backends.cuda.matmul
    return (
        _describe_float32({"matmul": matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn})
        | {name: os.environ.get(name, "unset") for name in _CUDA_VARIABLES}
        | {name: str(getattr(matmul, name)) for name in _CUDA_SWITCHES}
    )


def _describe_float32(backends: Mapping[str, Any]) -> dict[str, str]:
    # "none" is what torch has until something is set, and means the same as "ieee".
    return {
        f"float32 {kind}": backend.fp32_precision.replace("none", "ieee")
        for kind, backend in backends.items()
    }


def cache_key(device: torch.device) -> dict[str, str]:
    """Returns what a cached result of `device` depends on.

    That leaves out purestep's own code, every edit of which would otherwise empty the caches.
    """
    key = {name: value for name, value in describe(device).items() if name not in _LABELS}
    key["deterministic"] = str(torch.are_deterministic_algorithms_enabled())
    key["purestep"] = __version__
    key["threads"] = str(torch.get_num_threads()) if device.type == "cpu" else ""
    return key


def list_differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Returns a phrase for each difference between the environments `old` and `new` that can change bits.

    Example:
        >>> list_differences({"torch": "2.9", "commit": "a1"}, {"torch": "2.10", "commit": "b2"})
        ['torch: 2.9 -> 2.10']
    """
    phrases = []
    for name in {**old, **new}:
        if name not in _LABELS and differs_in([old], new, name):
            phrases.append(f"{name}: {old.get(name)} -> {new.get(name)}")
            if name == "arithmetic":
                commit = f" at commit {old['commit'][:10]}" if "commit" in old else ""
                phrases[-1] += f" (the former is that of purestep {old.get('purestep')}{commit})"
    return phrases


def differs_in(olds: Iterable[Mapping[str, str]], new: Mapping[str, str], *names: str) -> bool:
    """Returns whether one of the `olds` has another value than `new` for one of the `names`.

    What only one of them has recorded, such as a library that was installed later, doesn't count.
    """
    for old in olds:
        for name in names:
            is_comparable = name == OTHER_PROCESSES or (name in old and name in new)
            if is_comparable and old.get(name) != new.get(name):
                return True
    return False


def has_other_machine(olds: Iterable[Mapping[str, str]], new: Mapping[str, str]) -> bool:
    """Returns whether `new` has other hardware or libraries than one of the `olds`, purestep aside."""
    return differs_in(olds, new, OTHER_PROCESSES, *(new.keys() - {*_LABELS, "arithmetic"}))


def rounding_error(precision: str, environments: Iterable[Mapping[str, str]]) -> float:
    """Returns by what fraction results in `precision` may differ between `environments` by rounding alone."""
    if precision != "fp32":
        return 5e-2
    # A GPU's convolutions round their fp32 inputs to 10 bits.
    return 1e-2 if any(environment.get("device") != "cpu" for environment in environments) else 1e-4


def peak_memory_mb(device: torch.device) -> float:
    """Returns the most memory that this process has held on `device`, in megabytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e6


@cache
def _describe_software() -> dict[str, str]:
    code_digest = hash_parts((file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py"))), digits=12)
    versions = {"python": platform.python_version(), "purestep": f"{__version__}+{code_digest}"}
    versions["arithmetic"] = str(ARITHMETIC_VERSION)
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    # In a checkout that is purestep's commit. Otherwise it is that of the user's project, if any.
    folder = _PACKAGE if (_PACKAGE.parent / ".git").exists() else Path()
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "rev-parse", "HEAD"]
        versions["commit"] = subprocess.check_output(
            command, cwd=folder, stderr=subprocess.DEVNULL, text=True
        ).strip()
    return versions


@cache
def _read_processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
