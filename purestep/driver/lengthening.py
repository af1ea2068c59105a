from purestep.driver.resume.length_checks import read_stored_stage as read_stored_stage  # SHIM
