"""Moved."""

from purestep.models.pretrained.model_specs import ADAPTER_CONFIG as ADAPTER_CONFIG  # SHIM
from purestep.models.pretrained.model_specs import Pretrained as Pretrained  # SHIM
from purestep.models.pretrained.model_specs import RandomVlm as RandomVlm  # SHIM
from purestep.models.pretrained.model_specs import find_model_class, find_processor_class, hide_progress_bars
from purestep.models.pretrained.model_specs import train_byte_pairs as train_byte_pairs  # SHIM

auto_class = find_model_class  # SHIM
no_progress_bars = hide_progress_bars  # SHIM
processor_class = find_processor_class  # SHIM
