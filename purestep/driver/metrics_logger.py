from purestep.driver.recording.metrics_log import MetricsLogger as MetricsLogger  # SHIM
from purestep.driver.recording.training_warnings import RewardWatch as RewardWatch  # SHIM
