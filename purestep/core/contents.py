"""Former names."""

from purestep.core.object_contents import find_contents

contents = find_contents  # SHIM
