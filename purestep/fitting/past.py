"""A past step of a run of `fit`, which runs on the user's model and leaves that as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from purestep.core.snapshots import Snapshot, copy_structure, leaving_unchanged
from purestep.driver.run import Run
from purestep.replay.past import PastStep, look_inside
from purestep.runtime import environment

_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward", "_backward"))]


def look_inside_fit(run: Run, model: nn.Module, step: int) -> PastStep:
    """Returns what `past_step` does. Its `model` is a copy, whose hooks the step calls too."""
    in_run: list[Snapshot] = []  # with the run's device and adapters, once the step has been built
    copies: list[nn.Module] = []

    @contextmanager
    def scope() -> Iterator[None]:
        with environment.preserved(), leaving_unchanged(model):
            environment.prepare(run.info.threads, run.experiment.deterministic)
            in_run[0].restore()
            for copy in copies:
                _add_hooks_(model, copy)
            yield

    def copy_model(model: nn.Module) -> nn.Module:
        copies.append(copy_structure(model))
        return copies[0]

    past = look_inside(run, None, step, scope, copy_model)
    in_run.append(Snapshot(model))
    return past


def _add_hooks_(model: nn.Module, copy: nn.Module) -> None:
    for module, copied in zip(model.modules(), copy.modules(), strict=True):
        for name in _HOOKS:
            hooks = getattr(module, name)
            hooks.update({key: hook for key, hook in getattr(copied, name).items() if key not in hooks})
