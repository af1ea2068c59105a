"""The machine and the software: set up for repeatable results, and described for the record."""

import hashlib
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
from purestep.core.memory import explaining_lack_of_memory
from purestep.utils.errors import UserError

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = (
    "torch", "torchvision", "numpy", "pillow", "sentencepiece", "timm", "transformers", "peft", "tokenizers",
)  # fmt: skip
_CUDA_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")
OTHER_PROCESSES = "other processes"  # the entry that says how they differ from the first, if they do
_LABELS = ("purestep", "commit")  # These tell what to install. The "arithmetic" tells whether it matters.


def prepare(threads: int, deterministic: bool) -> None:
    torch.set_num_threads(threads)
    # Unlike set_deterministic_debug_mode, this also keeps Inductor from choosing kernels by timing them.
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not deterministic


@contextmanager
def preserved() -> Iterator[None]:
    """Afterwards, what `prepare` changes in torch is as it was."""
    fill: Any = torch.utils.deterministic
    threads, is_filling, benchmark = (
        torch.get_num_threads(),
        fill.fill_uninitialized_memory,
        torch.backends.cudnn.benchmark,
    )
    deterministic, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        fill.fill_uninitialized_memory, torch.backends.cudnn.benchmark = is_filling, benchmark


@contextmanager
def explaining_torch_errors() -> Iterator[None]:
    """Turns a lack of memory that nothing has explained, or of a deterministic kernel, into a `UserError`."""
    try:
        with explaining_lack_of_memory("the model and its inputs", "Make one of them smaller."):
            yield
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise UserError(
            f"The operation {operation} has no deterministic algorithm. Replace it, or give up exact "
            "replay with Experiment.deterministic=False."
        ) from None


def describe(device: torch.device) -> dict[str, str]:
    """Whatever can change the bits of a result, apart from the run's own settings."""
    hardware = {"cpu": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})", "device": "cpu"}
    if device.type == "cuda":
        hardware["device"] = torch.cuda.get_device_name(device)
        hardware["cuda"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return hardware | describe_rounding(device) | _software()


def describe_rounding(device: torch.device) -> dict[str, str]:
    """Returns the switches that change how products are rounded, such as TF32. Any import may set them."""
    backends: Any = torch.backends
    if device.type != "cuda":
        kinds = {"matmul": backends.mkldnn.matmul, "conv": backends.mkldnn.conv, "rnn": backends.mkldnn.rnn}
        return _describe_float32(kinds)
    matmul = backends.cuda.matmul
    return (
        _describe_float32({"matmul": matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn})
        | {name: os.environ.get(name, "unset") for name in _CUDA_VARIABLES}
        | {
            name: str(getattr(matmul, name))
            for name in (
                "allow_bf16_reduced_precision_reduction",
                "allow_fp16_reduced_precision_reduction",
                "allow_fp16_accumulation",
            )
        }
    )


def _describe_float32(backends: Mapping[str, Any]) -> dict[str, str]:
    # "none" is what torch has until something is set, and means the same as "ieee".
    return {f"float32 {kind}": x.fp32_precision.replace("none", "ieee") for kind, x in backends.items()}


def cache_key(device: torch.device) -> dict[str, str]:
    """Without purestep's own code, every edit of which would otherwise empty the caches."""
    described = {name: value for name, value in describe(device).items() if name not in _LABELS}
    settings = {"deterministic": str(torch.are_deterministic_algorithms_enabled()), "purestep": __version__}
    return described | settings | {"threads": str(torch.get_num_threads()) if device.type == "cpu" else ""}


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Returns a phrase such as "torch: 2.9 -> 2.10" for each difference that can change bits."""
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
    return any(
        old.get(name) != new.get(name) and (name == OTHER_PROCESSES or (name in old and name in new))
        for old in olds
        for name in names
    )


def has_other_machine(olds: Iterable[Mapping[str, str]], new: Mapping[str, str]) -> bool:
    """Returns whether the hardware or a library differs, whatever the version of purestep."""
    return differs_in(olds, new, OTHER_PROCESSES, *(new.keys() - {*_LABELS, "arithmetic"}))


def rounding_error(precision: str, environments: Iterable[Mapping[str, str]]) -> float:
    """Returns by what fraction a model's results may differ between these machines for rounding alone."""
    if precision != "fp32":
        return 5e-2
    # A GPU's convolutions round their fp32 inputs to 10 bits.
    return 1e-2 if any(environment.get("device") != "cpu" for environment in environments) else 1e-4


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


@cache
def _software() -> dict[str, str]:
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py"))))
    versions = {"python": platform.python_version(), "purestep": f"{__version__}+{code.hexdigest()[:12]}"}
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
def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
