"""Lets the processes that torchrun or srun has started find each other."""

import os
import re
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from purestep.utils.errors import UserError, require

TIMEOUT = timedelta(hours=1)


def slurm_variables(environment: dict[str, str]) -> dict[str, str]:
    """Returns the variables that torchrun would have set, if `environment` is that of a task of srun."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    size = environment.get("WORLD_SIZE") or tasks
    if "RANK" in environment or 1 in (int(tasks), int(size)):
        return {}
    require(
        int(size) == int(tasks),
        f"WORLD_SIZE is {size}, but srun has started {tasks} tasks. Unset it, or make the two agree.",
    )
    # The steps of one job may run at once, and so may jobs with neighbouring ids.
    job, step = (int(environment.get(f"SLURM_{name}_ID", "0")) for name in ("JOB", "STEP"))
    return {
        "WORLD_SIZE": tasks,
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(20_000 + (101 * job + step) % 10_000),
    }


def _first_host(hosts: str) -> str:
    """Returns the first name in a list such as `gpu[03-05,09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def meet() -> tuple[Any, int, int]:
    """Returns a store that holds no key yet, this process's rank, and the number of processes."""
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    require(not missing, f"WORLD_SIZE is set, but not {', '.join(missing)}. Launch with torchrun or srun.")
    store, rank, size = next(rendezvous("env://", timeout=TIMEOUT))
    store = PrefixStore("purestep", store)
    return PrefixStore(agree_on_prefix(store, rank, size), store), rank, size


def agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """Returns a new prefix for the keys of the `store`, which is the same on every process.

    torchrun's store outlives restarts, and each node counts those by itself. So any key may be stale. Each
    process asks under a random name, and only an answer to that name can be of this meeting.

    Args:
        store: the key-value store that the processes share.
        rank: this process's rank.
        size: the number of processes.
    """
    random_name = os.urandom(8).hex()
    if rank > 0:
        store.set(f"question/{rank}", random_name)
        prefix = store.get(f"answer/{random_name}").decode()
        store.set(f"{prefix}/ready/{rank}", "")
        return prefix
    prefix = random_name
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    waiting = list(range(1, size))
    while True:
        waiting = [other for other in waiting if not store.check([f"{prefix}/ready/{other}"])]
        if not waiting:
            return prefix
        require(time.monotonic() < deadline, f"The processes of rank {waiting} haven't joined in an hour.")
        for other in waiting:
            if store.check([f"question/{other}"]):
                store.set(f"answer/{store.get(f'question/{other}').decode()}", prefix)
        time.sleep(0.01)


def connect(store: Any, rank: int, size: int) -> None:
    """Starts torch's default process group, with the `store`, the `rank` and the `size` from `meet`."""
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    except RuntimeError as error:
        if not re.search("connectFullMesh|Unable to find (address|interface)", str(error)):
            raise
        raise UserError(
            "The processes have met, but gloo can't connect them. It takes the address of the machine's own "
            "name, which others may not reach. On each machine, set GLOO_SOCKET_IFNAME to the network "
            f"interface that joins them, such as eth0.\n{error}"
        ) from None
