"""Moved."""

from purestep.scoring.cider_reward import OUT_OF_REACH as OUT_OF_REACH  # SHIM
from purestep.scoring.cider_reward import Frequencies as Frequencies  # SHIM
from purestep.scoring.cider_reward import Spelling as Spelling  # SHIM
from purestep.scoring.cider_reward import cider_reward as cider_reward  # SHIM
from purestep.scoring.cider_reward import hash_references as hash_references  # SHIM
