"""Checks `fit` and the library's step on models such as users bring."""

import copy
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import purestep as ps
from purestep.core.graphs import graphed
from purestep.core.trees import map_tensors
from purestep.runtime import environment
from purestep.testing import assert_trees_equal
from scripts.gpu_checks import Checks
from tests.plain_loop import in_order, train_plainly, weights_of

_STEPS, _BATCH_SIZE = 6, 4


class Tagger(nn.Module):
    """It calls `flatten_parameters`, as many models with an LSTM do."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8), nn.Linear(8, 1)

    def forward(self, sequences: PackedSequence) -> Tensor:
        self.lstm.flatten_parameters()
        return self.head(self.lstm(sequences)[1][0][-1])


class Mixed(nn.Module):
    """A body in bf16 with a head in float32."""

    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(3, 8).bfloat16(), nn.Linear(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x.bfloat16()).float())


def squares(model: nn.Module, batch: object) -> Tensor:
    return (model(batch).float() - 1).square().mean()


def pack(rows: list[Tensor]) -> PackedSequence:
    return pack_sequence(rows, enforce_sorted=False)


def expand(rows: list[Tensor]) -> Tensor:
    return torch.stack(rows)[:, :1].expand(-1, 3)


def counting_sgd() -> ps.Transform:
    """Returns an optimizer of a user's own, whose counter starts on the host."""

    def update_(params: dict, grads: dict, state: dict, lr_scale: float) -> None:
        state["count"].add_(1)
        for name, param in params.items():
            param.sub_(0.1 * grads[name])

    return ps.Transform(lambda params: {"count": torch.tensor(0)}, update_)


def check_fit(folder: Path) -> Checks:
    with ps.seeded(ps.key(0)):
        rows, sequences = list(torch.randn(16, 3)), [torch.randn(1 + index % 4, 3) for index in range(16)]
        layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        usual, tagger, mixed, linear = nn.Sequential(*layers), Tagger(), Mixed(), nn.Linear(3, 1)

    def fit(
        name: str, model: nn.Module, optimizer: ps.Transform, data: list, **options: object
    ) -> ps.TrainState:
        options = {"steps": _STEPS, "batch_size": _BATCH_SIZE, "shuffle": False, "workers": 0} | options
        return ps.fit(model, squares, optimizer, data, validation=data[:6], workdir=folder / name, **options)

    def repeats(precision: str) -> None:
        def train(name: str, **options: object) -> ps.TrainState:
            options |= {"precision": precision, "shards": 2, "seed": 0}
            return fit(f"{name}_{precision}", usual, ps.adamw(0.1), rows, **options)

        straight = train("straight")
        assert straight.device().type == "cuda"
        train("resumed", stop_after=2)
        with mock.patch.object(graphed, "log") as log:
            assert_trees_equal(train("resumed", workers=2, cuda_graphs=True), straight)
        log.warning.assert_not_called()
        assert_trees_equal(train("resumed", replay=True), straight)
        best = copy.deepcopy(usual)
        ps.best_state(folder / f"resumed_{precision}").load_into(best)
        assert best.cuda().eval()(torch.stack(rows).cuda()).isfinite().all()

    def equals_a_plain_loop(
        name: str, model: nn.Module, optimizers: tuple, data: list, collate_fn: Callable, **options: object
    ) -> None:
        state = fit(name, model, optimizers[0], data, collate_fn=collate_fn, **options)
        batches = [batch.to("cuda") for batch in in_order(data, _BATCH_SIZE, _STEPS, collate_fn)]
        plain = weights_of(train_plainly(copy.deepcopy(model).cuda(), squares, optimizers[1], batches))
        # cuDNN rounds an LSTM's products to 10 bits, and bf16 has 8.
        tolerance = {"rtol": 0.02, "atol": 2e-3} if model in (tagger, mixed) else {}
        torch.testing.assert_close(*map_tensors(Tensor.cpu, (state.params, plain)), **tolerance)

    sgd = ps.sgd(0.1, momentum=0.0), lambda params: torch.optim.SGD(params, 0.1)
    adamw = ps.adamw(0.01), lambda params: torch.optim.AdamW(params, 0.01, fused=True)
    nadam = ps.from_torch(torch.optim.NAdam), torch.optim.NAdam
    custom_sgd = ps.chain([ps.clip_by_norm(1e9), counting_sgd()]), sgd[1]
    yield "resumes and replays in fp32, also with graphs", lambda: repeats("fp32")
    yield "resumes and replays in bf16, also with graphs", lambda: repeats("bf16")
    yield (
        "trains weights of two dtypes",
        lambda: equals_a_plain_loop("mixed", mixed, adamw, rows, torch.stack),
    )
    yield (
        "trains an LSTM on packed sequences",
        lambda: equals_a_plain_loop("lstm", tagger, sgd, sequences, pack, shards=2, workers=2),
    )
    yield (
        "takes a transform's counter along",
        lambda: equals_a_plain_loop("own", linear, custom_sgd, rows, torch.stack),
    )
    yield "takes torch's optimizers", lambda: equals_a_plain_loop("torch", linear, nadam, rows, torch.stack)
    yield (
        "gets expanded tensors from workers",
        lambda: equals_a_plain_loop("expanded", linear, sgd, rows, expand, workers=2),
    )


def check_fallback(folder: Path) -> Checks:
    """Steps that can't be graphs must say so, keep their bits, and leave the device usable."""
    environment.prepare(threads=1, deterministic=True)

    def falls_back(disturb: Callable[[Tensor], object] | None, **options: object) -> None:
        def loss(model: nn.Module, x: Tensor) -> ps.Mean:
            if disturb:
                disturb(x)
            return ps.Mean(model(x).square().sum(), len(x))

        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda()
        optimizer, batch, ends = ps.adam(0.1), torch.randn(4, 8).cuda(), []
        with mock.patch.object(graphed, "log") as log:
            for on in (False, True):
                step = ps.make_train_step(model, loss, optimizer, cuda_graphs=on, **options)
                state = ps.init_state(model, optimizer)
                for _ in range(3):
                    state, _ = step.donating(state, batch)
                ends.append(state)
        assert_trees_equal(*ends)
        assert options or log.warning.call_count == bool(disturb), log.warning.call_args_list

    yield "of a loss that reads on the host", lambda: falls_back(lambda x: x.sum().item())
    yield "of a loss that draws on the CPU", lambda: falls_back(lambda x: torch.rand(()))
    yield "or the same bits with recomputation", lambda: falls_back(None, recompute=["1"])
    # The warm-up doesn't notice this wait, so it aborts the capture.
    yield "after an aborted capture", lambda: falls_back(lambda x: torch.cuda.synchronize())
    yield "leaves later graphs working", lambda: falls_back(None)
