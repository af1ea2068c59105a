"""Catches the settings with which VL-BERT would train without an error, but not as it was asked to."""

import logging
from collections.abc import Callable

from purestep.core.state import TrainState
from purestep.data.images.regions import read_regions
from purestep.models.vlbert import VlBertModel
from purestep.tasks.common.dataset import Dataset
from purestep.tasks.common.vision import region_files
from purestep.tasks.interface import Stage
from purestep.utils.errors import UserError

log = logging.getLogger("purestep")

_GAINS = ("text_norm.weight", "region_norm.weight")


def refusing_frozen_zero_gains(
    init: Callable[[], TrainState], model: VlBertModel, stage: Stage
) -> Callable[[], TrainState]:
    """Wraps `init` in a check of the gains, which are only known once the model's weights are loaded."""
    as_built = model.get_parameter(_GAINS[0]).detach()

    def checked_init() -> TrainState:
        # Loading gives the tensors new memory. If it is due but hasn't happened, the state is a mere template
        # for a checkpoint, and its gains say nothing.
        is_template = stage.start_from and model.get_parameter(_GAINS[0]).data_ptr() == as_built.data_ptr()
        state = init()
        if not is_template and all(name in state.frozen and not state.frozen[name].any() for name in _GAINS):
            raise UserError(_cause_and_fix(stage))
        return state

    return checked_init


def _cause_and_fix(stage: Stage) -> str:
    zero = "Stage.start_from leaves them at 0" if stage.start_from else "VlBert.visual_gain starts them at 0"
    frozen, fix = "Stage.frozen", "Take them out of Stage.frozen"
    if stage.lora:
        frozen, fix = "Stage.lora", "Add them to Lora.also_train"
    return (
        f"Stage {stage.name} ignores the images. They reach VL-BERT only through the gains "
        f"{' and '.join(_GAINS)}, but {zero} and {frozen} keeps them there. {fix}, or bind "
        "Stage.start_from to a VL-BERT that has trained them."
    )


def warn_if_nothing_flips(dataset: Dataset) -> None:
    """It is no error, since a recipe that flips may be given a backbone, or features alone."""
    if not dataset.flip_regions:
        return
    if not dataset.vision.precomputed():
        log.warning("VlBert.flip_regions has no effect with a backbone. Vision.augmentation flips pixels.")
    elif read_regions(region_files(dataset.train().images)[0]).boxes is None:
        log.warning("VlBert.flip_regions has no effect, since these regions have no boxes to mirror.")
