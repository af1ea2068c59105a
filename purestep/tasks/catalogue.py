"""The gin names of the built-in tasks and their parts: `import purestep.tasks.catalogue` in a gin file."""

from purestep.data.augmentation import Augmentation
from purestep.data.captions import CaptionData
from purestep.data.features import Precomputed
from purestep.models.backbones import HuggingFace, SmallCnn, Timm, Torchvision
from purestep.models.decoder import Decoder
from purestep.models.decoding import Decoding
from purestep.tasks.captioner import Captioner
from purestep.tasks.captioning import Captioning
from purestep.tasks.scst import Scst
from purestep.tasks.vision import Vision

__all__ = [
    "Augmentation", "CaptionData", "Captioner", "Captioning", "Decoder", "Decoding", "HuggingFace",
    "Precomputed", "Scst", "SmallCnn", "Timm", "Torchvision", "Vision",
]  # fmt: skip
