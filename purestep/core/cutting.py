"""Former names."""

from purestep.core.batch_splitting import count_examples, split_batch
from purestep.core.batch_splitting import shard_sizes as shard_sizes  # SHIM

cut = split_batch  # SHIM
example_count = count_examples  # SHIM
