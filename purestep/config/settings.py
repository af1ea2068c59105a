from purestep.config.setting_values import is_built_in_parameter as is_built_in_parameter  # SHIM
from purestep.config.setting_values import is_mutable_on_resume as is_mutable_on_resume  # SHIM
from purestep.config.setting_values import list_bound_values, list_effective_values
from purestep.config.setting_values import parameter_name as parameter_name  # SHIM
from purestep.config.setting_values import short_name as short_name  # SHIM

bound_values = list_bound_values  # SHIM
effective_values = list_effective_values  # SHIM
