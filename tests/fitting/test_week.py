from tests.fitting.points import SORTED_BY_CLASS as SORTED_BY_CLASS  # SHIM
from tests.fitting.points import fit as fit  # SHIM
from tests.fitting.points import loss_fn as loss_fn  # SHIM
