"""Runs several training commands in one torchrun launch: each argument is a JSON list of flags."""

import json
import sys
from contextlib import nullcontext
from unittest import mock

from purestep.main import main
from purestep.runtime.process_group import join_processes

if __name__ == "__main__":
    with (
        join_processes() as group,
        mock.patch("purestep.runtime.process_group.join_processes", lambda device: nullcontext(group)),
    ):
        for flags in sys.argv[1:]:
            assert main(json.loads(flags)) == 0
