"""The gin names of the built-in tasks and their parts: `import purestep.tasks.catalogue` in a gin file.

Importing a class or a function here is all that it takes to make it configurable.
"""

# ruff: noqa: F401

from purestep.data.dataset import Data
from purestep.data.images.augmentation import Augmentation
from purestep.data.images.regions import Precomputed
from purestep.models.backbones import HuggingFace, SmallCnn, Timm, Torchvision
from purestep.models.caption_decoding import Decoding
from purestep.models.gan import GanSizes
from purestep.models.pretrained.model_specs import Pretrained, RandomVlm
from purestep.models.pythia import PythiaSizes
from purestep.models.text_decoder import Decoder
from purestep.scoring.text_scoring import Scoring
from purestep.tasks.captioning.captioner import Captioner
from purestep.tasks.captioning.cross_entropy import Captioning
from purestep.tasks.captioning.scst import Scst
from purestep.tasks.captioning.virtex import Bicaptioning, MaskedCaptioning, TokenClassification
from purestep.tasks.classification import Classification, InstanceClassification
from purestep.tasks.clip_lite.clip_lite import ClipLite
from purestep.tasks.clip_lite.negatives import Clusters
from purestep.tasks.common.text_encoder import Text
from purestep.tasks.common.text_rewards import cider_d, exact_match, final_answer, regex_match, vqa_accuracy
from purestep.tasks.common.vision import Vision
from purestep.tasks.extractive_qa.extractive_qa import ExtractiveQa
from purestep.tasks.gapped_text import GappedText
from purestep.tasks.generative.vlm import Vlm
from purestep.tasks.generative.vlm_cross_entropy import VlmCrossEntropy
from purestep.tasks.generative.vlm_policy_gradient import VlmPolicyGradient
from purestep.tasks.generative.vlm_preferences import VlmPreferences
from purestep.tasks.pythia_vqa import Pythia
from purestep.tasks.vlbert.memes import Memes
from purestep.tasks.vlbert.model_settings import VlBert
from purestep.tasks.vlbert.pretraining import VlBertPretraining
from purestep.tasks.vlbert.roc_star import RocStar
from purestep.tasks.vlbert.spatial_relations import SpatialRelations
from purestep.tasks.vlbert.vqa import VlBertVqa
from purestep.tasks.wgan import Wgan

__all__ = [name for name in dir() if not name.startswith("_")]
