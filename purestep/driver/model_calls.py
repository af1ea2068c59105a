from purestep.driver.recording.call_recorder import has_custom_model
from purestep.driver.recording.call_recorder import note_evaluation_calls as note_evaluation_calls  # SHIM

has_own_model = has_custom_model  # SHIM
