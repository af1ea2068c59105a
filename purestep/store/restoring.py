from purestep.store.state_templates import require_fit as require_fit  # SHIM
from purestep.store.state_templates import restore_into_ as restore_into_  # SHIM
from purestep.store.state_templates import take_from_rank_0 as take_from_rank_0  # SHIM
