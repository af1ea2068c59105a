from purestep.driver.resume.resume import resume_run as resume_run  # SHIM
