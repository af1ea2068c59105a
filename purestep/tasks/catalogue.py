"""The gin names of the built-in tasks and their parts: `import purestep.tasks.catalogue` in a gin file."""

from purestep.data.augmentation import Augmentation
from purestep.data.regions import Precomputed
from purestep.data.splits import Data
from purestep.models.backbones import HuggingFace, SmallCnn, Timm, Torchvision
from purestep.models.decoder import Decoder
from purestep.models.decoding import Decoding
from purestep.tasks.captioner import Captioner
from purestep.tasks.captioning import Captioning
from purestep.tasks.classification import Classification, InstanceClassification
from purestep.tasks.clip_lite import ClipLite
from purestep.tasks.negatives import Clusters
from purestep.tasks.scst import Scst
from purestep.tasks.text import Text
from purestep.tasks.virtex import Bicaptioning, MaskedCaptioning, TokenClassification
from purestep.tasks.vision import Vision

__all__ = [
    "Augmentation", "Bicaptioning", "Captioner", "Captioning", "Classification", "ClipLite", "Clusters",
    "Data", "Decoder", "Decoding", "HuggingFace",
    "InstanceClassification", "MaskedCaptioning", "Precomputed", "Scst", "SmallCnn", "Text", "Timm",
    "TokenClassification", "Torchvision", "Vision",
]  # fmt: skip
