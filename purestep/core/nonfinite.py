"""Handles a step whose loss or gradient is NaN or infinite, without making the host wait for a GPU."""

import math

import torch
from torch import Tensor

from purestep.core.foreach_kernels import has_list_kernels, host_can_read
from purestep.core.state import TrainState


def decide_update(
    state: TrainState, loss: Tensor, grad_norm: Tensor, uses_scaler: bool, halts: bool
) -> tuple[Tensor, TrainState]:
    """Decides whether a step's update is applied.

    Args:
        state: the state before the step.
        loss: float64 [].
        grad_norm: float [].
        uses_scaler: whether the loss was scaled, as in fp16. A gradient that overflows then only lowers the
            scale, and doesn't count as a failure.
        halts: whether a failure also skips the updates of all later steps.

    Returns:
        The decision as bool [], and the state with its new `scaler` and `first_nonfinite`.
    """
    is_usual = host_can_read(loss) and not (uses_scaler or state.first_nonfinite.item())
    if is_usual and math.isfinite(loss.item()) and math.isfinite(grad_norm.item()):
        return torch.ones((), dtype=torch.bool, device=loss.device), state
    is_running = (state.first_nonfinite == 0) | (not halts)
    applied = is_running & loss.isfinite() & grad_norm.isfinite()
    failed = ~applied
    if uses_scaler:
        overflowed = is_running & loss.isfinite() & ~grad_norm.isfinite() & state.scaler.handles_overflow()
        failed = failed & ~overflowed
        state = state.replace(scaler=state.scaler.adjust(applied, overflowed))
    first = torch.where(failed & (state.first_nonfinite == 0), int(state.step) + 1, state.first_nonfinite)
    return applied, state.replace(first_nonfinite=first)


class NonfiniteAlarm:
    """A watch on `state.first_nonfinite`, which raises a `FloatingPointError` once that is set.

    On a CPU it raises in the step itself. From a GPU it copies the flag to the host in the background, and
    raises in the first step that finds the copy complete.
    """

    def __init__(self) -> None:
        self._latest_flag: Tensor | None = None  # of the state that the step has last returned
        self._copy: Tensor | None = None  # a flag on its way to the host
        self._copy_done: torch.Event | None = None

    def check_new_state(self, state: TrainState) -> None:
        """Checks the `state` that a step is about to return, or starts to copy its flag."""
        flag = self._latest_flag = state.first_nonfinite
        if host_can_read(flag):
            _raise_if_set(flag)
        elif self._copy is None and has_list_kernels() and not flag.is_meta:
            self._copy = flag.to("cpu", non_blocking=True)
            self._copy_done = torch.cuda.current_stream(flag.device).record_event() if flag.is_cuda else None

    def check_earlier_steps(self, state: TrainState) -> None:
        """Checks a flag that has reached the host, if `state` is the one that the last step returned."""
        if state.first_nonfinite is not self._latest_flag:
            self._copy = None
        elif self._copy is not None and (self._copy_done is None or self._copy_done.query()):
            flag = self._copy
            self._copy = None
            _raise_if_set(flag)


def _raise_if_set(flag: Tensor) -> None:
    step = int(flag)
    if step:
        raise FloatingPointError(
            f"The loss or the gradient of step {step} is NaN or infinite, so it has changed no weight. To "
            "skip such steps and go on, give make_train_step skip_nonfinite=True."
        )
