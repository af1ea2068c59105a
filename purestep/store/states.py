from purestep.store.save_and_restore import best_state as best_state  # SHIM
from purestep.store.save_and_restore import restore as restore  # SHIM
from purestep.store.save_and_restore import save as save  # SHIM
