from purestep.runtime.prefetcher import Prefetcher as Prefetcher  # SHIM
