from purestep.store.evaluation_details import collect_details

details = collect_details  # SHIM
