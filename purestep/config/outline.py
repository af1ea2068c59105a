from purestep.config.preview import preview_experiment
from purestep.config.preview import walk_fields as walk_fields  # SHIM

outline = preview_experiment  # SHIM
