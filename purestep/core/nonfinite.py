"""Raises at a step that isn't finite, without making the host wait for a GPU."""

import torch
from torch import Tensor

from purestep.core.state import TrainState
from purestep.core.trees import has_list_kernels, host_can_read


class NonfiniteAlarm:
    """On a CPU it raises in the step itself. From a GPU it copies the flag, and reads it once it is there."""

    def __init__(self) -> None:
        self._latest: Tensor | None = None  # the flag of the state that the step has last returned
        self._copy: tuple[Tensor, torch.Event | None] | None = None  # on its way to the host

    def check(self, state: TrainState) -> None:
        """Takes the state that a step is about to return."""
        flag = self._latest = state.first_nonfinite
        if host_can_read(flag):
            _raise_if_set(flag)
        elif self._copy is None and has_list_kernels() and not flag.is_meta:
            copy = flag.to("cpu", non_blocking=True)
            self._copy = copy, torch.cuda.current_stream(flag.device).record_event() if flag.is_cuda else None

    def check_earlier(self, state: TrainState) -> None:
        """Takes the state that a step starts from. The copy is only of use if that is the latest."""
        if state.first_nonfinite is not self._latest:
            self._copy = None
        elif self._copy and (self._copy[1] is None or self._copy[1].query()):
            (flag, _), self._copy = self._copy, None
            _raise_if_set(flag)


def _raise_if_set(flag: Tensor) -> None:
    if step := int(flag):
        raise FloatingPointError(
            f"The loss or the gradient of step {step} is NaN or infinite, so it has changed no weight. To "
            "skip such steps and go on, give make_train_step skip_nonfinite=True."
        )
