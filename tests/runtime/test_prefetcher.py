import os
import resource
import time
from dataclasses import replace
from multiprocessing import Array
from pathlib import Path
from unittest import mock

import pytest
import torch

from purestep.core.trees import map_tensors
from purestep.runtime import prefetcher as prefetching
from purestep.runtime.devices import to_device
from purestep.runtime.prefetcher import Prefetcher
from purestep.runtime.process_group import ProcessGroup

CPU, CUDA = ProcessGroup(torch.device("cpu")), ProcessGroup(torch.device("cuda", 0))


def prefetcher(group=CPU, workers=None, budget_mb=2000):
    return Prefetcher(group, workers, budget_mb)


@pytest.mark.parametrize(("cores", "sharers", "workers"), [(8, 1, 7), (96, 1, 16), (96, 8, 11), (2, 4, 1)])
def test_a_gpu_gets_its_part_of_the_cores_as_workers(cores, sharers, workers, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    prefetchers = (prefetcher(), prefetcher(replace(CUDA, core_sharers=sharers)), prefetcher(CUDA, 3))
    assert [instance.worker_count() for instance in prefetchers] == [0, workers, 3]


def test_default_workers_give_way_to_a_task_that_builds_its_batches_on_the_gpu(gpu, monkeypatch):
    def build(item):
        return int(torch.tensor(item).cuda()) if item >= 2 else item

    monkeypatch.setattr(Prefetcher, "worker_count", lambda self: 2)
    with mock.patch.object(prefetching.log, "warning") as warning:
        assert list(prefetcher(CUDA).map(build, range(5))) == [0, 1, 2, 3, 4]
    assert "re-initialize CUDA" in warning.call_args[0][0]
    with pytest.raises(RuntimeError, match="re-initialize CUDA"):
        list(prefetcher(CUDA, 2).map(build, range(5)))


def test_a_batch_that_cannot_leave_its_worker_is_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match="can't hand over its batch"):
        list(prefetcher(workers=1).map(lambda item: lambda: 0, range(2)))


@pytest.mark.parametrize(
    ("megabytes", "most_ahead"),
    [([1] * 12, 4), ([7] * 5, 1), ([0.001] * 12, 8), ([0.001] * 2 + [2] * 18, 2)],
    ids=["four fit", "none fits", "all fit", "they grow"],
)
def test_the_batches_ahead_fit_into_the_budget(megabytes, most_ahead, gpu):
    """A batch is ahead from when a worker starts on it. The bound holds once a large one has been seen."""
    started_by, ahead = Array("i", len(megabytes)), []

    def build(item):
        started_by[item] = os.getpid()
        return torch.full((int(megabytes[item] * 1e6),), item, dtype=torch.uint8)

    for item, batch in enumerate(prefetcher(CUDA, workers=4, budget_mb=6).map(build, range(len(megabytes)))):
        assert (batch[0], len(batch)) == (item, int(megabytes[item] * 1e6))
        time.sleep(0.03)  # The workers get as far as they may.
        if item >= 3 or megabytes[0] == megabytes[-1]:
            ahead.append(sum(Path(f"/proc/{process}").exists() for process in started_by[item + 1 :]))
            assert gpu.pinned.alive <= (most_ahead + 2) * max(megabytes) * 1.1e6
    assert 1 <= max(ahead) <= most_ahead


def test_a_batch_may_hold_more_tensors_than_a_process_may_have_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 200, limits[1]))
    try:
        batches = list(
            prefetcher(workers=2).map(lambda n: [torch.tensor([n, i]) for i in range(2000)], range(4))
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [torch.stack(batch).sum(0).tolist() for batch in batches] == [
        [2000 * n, 1999000] for n in range(4)
    ]


def odd_tensors(seed):
    x = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(seed))
    return {
        "channels last": x.to(memory_format=torch.channels_last),
        "expanded": x[:, :1].expand(-1, 7, -1, -1),
        "with gaps": x[..., ::2],
        "with wide gaps": torch.ones(3, 100_000)[:, seed],
        "misaligned": x.flatten()[1:],
        "empty": x[:0],
        "scalar": x.sum().bfloat16(),
        "in a tuple": (x > 0, x.long()),
    }


def describe(tensor):
    return tensor.dtype, tensor.stride(), tensor.storage_offset() * tensor.itemsize % 64, tensor.tolist()


def test_tensors_arrive_with_their_layout_and_can_be_moved_to_a_gpu(gpu):
    for seed, batch in enumerate(prefetcher(CUDA, 1).map(odd_tensors, range(3))):
        built_here = odd_tensors(seed)
        assert map_tensors(describe, batch) == map_tensors(describe, built_here)
        assert batch["expanded"].is_pinned() == bool(seed)  # The first is built by this process.
        moved, expected = (to_device(tree, CUDA.device) for tree in (batch, built_here))
        assert map_tensors(describe, moved) == map_tensors(describe, expected)


def test_writing_to_one_tensor_of_a_batch_leaves_the_others_usable_by_autograd():
    _, (x, y) = prefetcher(workers=1).map(lambda item: (torch.ones(2), torch.ones(2)), range(2))
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * x).sum()
    y.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_tensors_of_a_subclass_count_and_arrive_also_when_the_workers_start_anew():
    from torchvision.tv_tensors import Image

    def build(item):
        return Image(torch.full((1, 1000 if item > 1 else 1, 1000), item, dtype=torch.uint8))

    with mock.patch.object(prefetching, "_run_workers", wraps=prefetching._run_workers) as starts:
        batches = list(prefetcher(workers=2, budget_mb=2).map(build, range(8)))
    assert [(type(batch), batch.max()) for batch in batches] == [(Image, item) for item in range(8)]
    assert [call.args[2:4] for call in starts.call_args_list] == [(2, 2), (1, 1)]
