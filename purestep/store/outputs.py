from purestep.store.output_files import require_free as require_free  # SHIM
from purestep.store.output_files import write_output as write_output  # SHIM
