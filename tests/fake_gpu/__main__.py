"""purestep's command line on the stand-in, also for torchrun: python -m tests.fake_gpu --gin_file=..."""

import os
import sys

from purestep.main import main
from tests.fake_gpu import pretend_gpu

with pretend_gpu(count=int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
    status = main()
sys.exit(status)
