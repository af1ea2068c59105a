from purestep.replay.stored_run import open_for_replay as open_for_replay  # SHIM
