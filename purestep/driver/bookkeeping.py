from purestep.driver.recording.recorder import StageRecorder

StageBookkeeping = StageRecorder  # SHIM
