"""Moved."""

from purestep.models.pretrained.model_specs import ADAPTER_CONFIG as ADAPTER_CONFIG  # SHIM
from purestep.models.pretrained.model_specs import Pretrained as Pretrained  # SHIM
from purestep.models.pretrained.model_specs import RandomVlm as RandomVlm  # SHIM
from purestep.models.pretrained.model_specs import auto_class as auto_class  # SHIM
from purestep.models.pretrained.model_specs import no_progress_bars as no_progress_bars  # SHIM
from purestep.models.pretrained.model_specs import processor_class as processor_class  # SHIM
from purestep.models.pretrained.model_specs import train_byte_pairs as train_byte_pairs  # SHIM
