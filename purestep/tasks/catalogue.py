"""The gin names of the built-in tasks and their parts: `import purestep.tasks.catalogue` in a gin file."""

from purestep.data.augmentation import Augmentation
from purestep.data.regions import Precomputed
from purestep.data.splits import Data
from purestep.models.backbones import HuggingFace, SmallCnn, Timm, Torchvision
from purestep.models.decoder import Decoder
from purestep.models.decoding import Decoding
from purestep.models.gan import GanSizes
from purestep.models.pythia import PythiaSizes
from purestep.tasks.captioner import Captioner
from purestep.tasks.captioning import Captioning
from purestep.tasks.classification import Classification, InstanceClassification
from purestep.tasks.clip_lite import ClipLite
from purestep.tasks.gapped_text import GappedText
from purestep.tasks.memes import Memes
from purestep.tasks.negatives import Clusters
from purestep.tasks.pythia import Pythia
from purestep.tasks.roc_star import RocStar
from purestep.tasks.scst import Scst
from purestep.tasks.spatial import SpatialRelations
from purestep.tasks.text import Text
from purestep.tasks.virtex import Bicaptioning, MaskedCaptioning, TokenClassification
from purestep.tasks.vision import Vision
from purestep.tasks.vlbert import VlBert
from purestep.tasks.vlbert_pretraining import VlBertPretraining
from purestep.tasks.vlbert_vqa import VlBertVqa
from purestep.tasks.wgan import Wgan

__all__ = [
    "Augmentation", "Bicaptioning", "Captioner", "Captioning", "Classification", "ClipLite", "Clusters",
    "Data", "Decoder", "Decoding", "GanSizes", "GappedText", "HuggingFace", "InstanceClassification",
    "MaskedCaptioning", "Memes", "Precomputed", "Pythia", "PythiaSizes", "RocStar", "Scst", "SmallCnn",
    "SpatialRelations", "Text", "Timm", "TokenClassification", "Torchvision", "Vision", "VlBert",
    "VlBertPretraining", "VlBertVqa", "Wgan",
]  # fmt: skip
