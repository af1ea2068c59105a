from purestep.config.build import build_experiment
from purestep.config.gin_syntax import fill_macros as fill_macros  # SHIM
from purestep.config.references import find_routes, list_arguments, trim_for_prediction

build = build_experiment  # SHIM
routes = find_routes  # SHIM
arguments_in_force = list_arguments  # SHIM
for_prediction = trim_for_prediction  # SHIM
