from purestep.store.run_folder import read_findings as read_findings  # SHIM
from purestep.store.run_folder import write_findings as write_findings  # SHIM
