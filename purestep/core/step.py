"""The pure training and evaluation steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from purestep.core.attributes import setting_attributes_aside
from purestep.core.checks.findings import Checks
from purestep.core.checks.weight_writes import FrozenWatch, known_writes
from purestep.core.functional import functional, mode, refusing_writes
from purestep.core.gating import assign_if_
from purestep.core.gradients import CountFn, GradientFn
from purestep.core.keys import fold_in, seeded_with_python_and_numpy
from purestep.core.losses import Mean
from purestep.core.nonfinite import NonfiniteAlarm
from purestep.core.objective import LossFn
from purestep.core.schedules import Schedule, require_schedule
from purestep.core.shards import Reduce
from purestep.core.state import TrainState
from purestep.core.transforms import Transform, apply_if_, global_norm, require_transform
from purestep.core.trees import Params, Tree, clone, host_can_read
from purestep.core.vmapping import unfused_if_vmapped

# Under the key SAMPLES, a step that samples texts may return a list of JSON objects.
Metrics = dict[str, Mean | Tensor | float | list[dict[str, Any]]]
SAMPLES = "samples"
StepFn = Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
EvalStep = Callable[[TrainState, Tree], Tree]
_READ_ONLY = "An evaluation must leave the state as it is."


@dataclass(frozen=True)
class TrainStep:
    """`train_step(state, batch) -> (state, metrics)`, which changes neither argument."""

    _step: Callable[[TrainState, Tree, bool], tuple[TrainState, Metrics]]
    is_checked: bool = False  # It checks by itself that it repeats, so the driver needn't take it twice.

    def __call__(self, state: TrainState, batch: Tree) -> tuple[TrainState, Metrics]:
        with unfused_if_vmapped():
            return self._step(state, batch, False)

    def donating(self, state: TrainState, batch: Tree) -> tuple[TrainState, Metrics]:
        """The same bits without a copy. It reuses the memory of `state`, which must not be read again."""
        return self._step(state, batch, True)


def choose_step(train_step: StepFn, *, donate: bool) -> StepFn:
    """Returns the step's `donating` form if `donate` is set and it has one, and otherwise the step itself."""
    if donate:
        return getattr(train_step, "donating", train_step)
    return train_step


def make_train_step(
    model: nn.Module,
    loss_fn: LossFn,
    optimizer: Transform,
    *,
    schedule: Schedule | None = None,
    total_steps: int | None = None,
    precision: str = "fp32",
    shards: int = 1,
    counts: CountFn | None = None,
    reduce: Reduce | None = None,
    skip_nonfinite: bool = False,
    halt_on_nonfinite: bool = False,
    compile: bool = False,
    recompute: Sequence[str] = (),
    layer_statistics: bool = False,
    cuda_graphs: bool = False,
    backward: str | None = None,
    loss_per_shard: bool = False,
    buffer_rules: Mapping[str, str] | None = None,
    checks: Checks | None = None,
) -> TrainStep:
    """Builds the usual step: differentiate, add up the shards, update.

    `train_step(state, batch)` returns the next state and a dictionary of metrics, such as "loss".
    `train_step.donating(state, batch)` gives the same bits without a copy, and overwrites `state`.
    The first call tries the loss a few more times, and raises a `UserError` if a step would compute something
    else than a plain loop. A NaN or infinite loss or gradient raises a `FloatingPointError`.

    Args:
        model: gives the structure and each module's mode. Its tensors come from the state.
        loss_fn: `(model, shard) -> scalar, Mean, Loss or WholeBatch`, written as for an ordinary module. If
            it has a parameter `step`, that gets the number of steps taken.
        schedule: multiplies every learning rate. Most schedules need `total_steps`.
        precision: "fp32", or "bf16" or "fp16" under autocast. fp16 uses the state's loss scaler.
        shards: the parts that a batch is cut into. On one process, this is gradient accumulation.
        counts: `shard -> {term: count}`. It saves a forward pass, if a loss has several terms whose counts
            differ between shards.
        reduce: adds tensors across processes.
        skip_nonfinite: skips the update of a NaN or infinite step, instead of raising.
        halt_on_nonfinite: skips that update and every later one, instead of raising.
        compile: runs the forward and backward pass under `torch.compile`, with static shapes.
        recompute: patterns of modules that run again in the backward pass instead of keeping activations.
        layer_statistics: adds the norms of each layer's weights and gradient to the metrics.
        cuda_graphs: replays each shard's forward and backward pass as a CUDA graph, with the same bits.
        backward: "autograd" calls `backward()`, and "func" differentiates with `torch.func`. By default the
            latter is used where it is needed, which is for `compile` and under vmap. Their bits may differ.
        loss_per_shard: allows a loss that depends on how the batch is cut. A scalar then counts as a mean
            over its shard's examples.
        buffer_rules: how to combine a buffer that each shard updates, by pattern: "sum", "max", "min" or
            "mean".
        checks: for the driver, which stores what the first call finds.
    """
    require_transform(optimizer)
    require_schedule(schedule)
    gradient_fn = GradientFn(
        model, loss_fn,
        counts=counts, shards=shards, reduce=reduce or Reduce(), precision=precision,
        compile=compile, recompute=recompute, cuda_graphs=cuda_graphs, backward=backward,
        loss_per_shard=loss_per_shard, buffer_rules=buffer_rules or {}, checks=checks or Checks(),
    )  # fmt: skip
    alarm = None if skip_nonfinite or halt_on_nonfinite else NonfiniteAlarm()
    halts = halt_on_nonfinite or not skip_nonfinite

    def step(state: TrainState, batch: Tree, donate: bool) -> tuple[TrainState, Metrics]:
        if alarm:
            alarm.check_earlier(state)
        if not donate:  # Before the forward pass, since that may write to the weights too.
            state = state.replace(params=clone(state.params))
        state = gradient_fn.prepare(state, batch)
        loss, grads, buffers, means = gradient_fn(state, batch)
        grad_norm = global_norm(grads) if grads else loss.new_zeros((), dtype=torch.float32)
        lr_scale = schedule(int(state.step), total_steps) if schedule else 1.0
        if "plateau" in (state.controls or {}):
            lr_scale *= float(state.controls["plateau"]["lr_factor"])
        norms = _layer_norms(grad_norm=grads, weight_norm=state.params) if layer_statistics else {}
        applied, verdict = _judge(state, loss, grad_norm, precision == "fp16", halts)
        if alarm:
            alarm.check(verdict)

        params, opt_state = dict(state.params), state.opt_state if donate else clone(state.opt_state)
        if grads:
            apply_if_(applied, optimizer, params, grads, opt_state, lr_scale)
        if not (host_can_read(applied) and applied):
            latest = [buffers[name].to(old.dtype) for name, old in state.buffers.items()]
            buffers = clone(state.buffers)
            assign_if_(applied, list(buffers.values()), latest)

        metrics: Metrics = {**means, **norms, "loss": loss, "grad_norm": grad_norm, "skipped": ~applied}
        for pattern, rate in optimizer.learning_rates.items():
            metrics["lr" if pattern == "*" else f"lr/{pattern}"] = rate * lr_scale
        if precision == "fp16":
            metrics["loss_scale"] = state.scaler.scale
        return verdict.replace(
            step=state.step + 1, params=params, buffers=buffers, opt_state=opt_state
        ), metrics

    return TrainStep(step, is_checked=True)


def _layer_norms(**trees: Params) -> dict[str, Tensor]:
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for kind, tensors in trees.items():
        names = sorted(tensors)
        norms = torch._foreach_norm([tensors[name] for name in names]) if names else []
        for name, norm in zip(names, norms, strict=True):
            layers[f"{kind}/{name.rpartition('.')[0] or name}"].append(norm)
    return {name: torch.stack(norms).norm() for name, norms in layers.items()}


def _judge(
    state: TrainState, loss: Tensor, grad_norm: Tensor, scaled: bool, halt: bool
) -> tuple[Tensor, TrainState]:
    """Whether to apply the update, and the state with its scaler and flag set. No host wait."""
    is_usual = host_can_read(loss) and not (scaled or state.first_nonfinite.item())
    if is_usual and math.isfinite(loss.item()) and math.isfinite(grad_norm.item()):
        return torch.ones((), dtype=torch.bool, device=loss.device), state
    live = (state.first_nonfinite == 0) | (not halt)
    applied = live & loss.isfinite() & grad_norm.isfinite()
    failed = ~applied
    if scaled:
        overflowed = live & loss.isfinite() & ~grad_norm.isfinite() & state.scaler.handles_overflow()
        failed = failed & ~overflowed
        state = state.replace(scaler=state.scaler.adjusted(applied, overflowed))
    first = torch.where(failed & (state.first_nonfinite == 0), int(state.step) + 1, state.first_nonfinite)
    return applied, state.replace(first_nonfinite=first)


def make_eval_step(
    model: nn.Module, function: Callable[[Any, Tree], Tree], *, precision: str = "fp32"
) -> EvalStep:
    """A pure `eval_step(state, batch)` that returns `function(model, batch)` in eval mode."""
    apply = functional(model, function, precision)

    tables = {
        id(module.weight)
        for module in model.modules()
        if getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    renormalised = {name for name, param in model.named_parameters() if id(param) in tables}
    modules, written = list(model.modules()), known_writes(model)

    def eval_step(state: TrainState, batch: Tree) -> Tree:
        weights = state.weights()
        writable = clone(
            state.buffers | {name: weights[name] for name in weights.keys() & (renormalised | written)}
        )
        # Aliases, so that code which sets `requires_grad` doesn't reach the state.
        read_only = {name: tensor.detach() for name, tensor in weights.items() if name not in writable}
        with (
            FrozenWatch().refusing_changes(read_only, _READ_ONLY),
            refusing_writes(read_only, _READ_ONLY),
            torch.no_grad(),
            setting_attributes_aside(model, modules),
            mode(model, False),
            seeded_with_python_and_numpy(fold_in(state.rng, "eval"), state.device()),
        ):
            return apply(read_only | writable, batch)

    return eval_step
