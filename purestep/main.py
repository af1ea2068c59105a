"""The command line: `python -m purestep.main`, or `purestep`."""

import atexit
import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout

from purestep.cli.output import Output
from purestep.cli.parser import parse
from purestep.utils.allocator import keep_freed_memory
from purestep.utils.errors import UserError
from purestep.utils.exits import Stopped, exit_status, log_to_standard_error, message_of
from purestep.utils.user_code import users_error

_PR_SET_PDEATHSIG = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    subcommand, arguments = parse(sys.argv[1:] if argv is None else argv)
    _end_with_launcher()
    log_to_standard_error()
    if subcommand == "score" and argv is None:  # A program that calls `main` manages its memory itself.
        _skip_memory_cleanup()
    try:
        # A subcommand imports only what it needs, and nothing that it prints can spoil the JSON.
        with redirect_stdout(sys.stderr):
            output: Output | None = importlib.import_module(f"purestep.cli.{subcommand}").run(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, Stopped, OSError) as error:
        # A message is enough for a mistake in the input, but not for a bug in the user's code.
        if (bug := users_error(error)) and not isinstance(bug, UserError | Stopped):
            traceback.print_exception(bug)
        print(f"purestep: {message_of(error)}", file=sys.stderr)
        if arguments.json and os.environ.get("RANK", "0") == "0":
            _printed(json.dumps({"error": message_of(error)}))
        return exit_status(error)
    if output is None:  # Only rank 0 reports.
        return 0
    return output.status if _printed(output.as_json() if arguments.json else output.text) else 2


def _printed(text: str) -> bool:
    encoding = sys.stdout.encoding or "utf-8"  # A caption may not fit the locale.
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has seen enough.
            print(f"purestep: Can't write to standard output: {message_of(error)}", file=sys.stderr)
            return False
    return True


def _skip_memory_cleanup() -> None:
    """Saves a short command the time to search for cycles, and to hand back memory that it soon needs."""
    gc.disable()
    atexit.register(gc.freeze)  # Python searches once more at exit, even so.
    keep_freed_memory()


def _end_with_launcher() -> None:
    """If torchrun or a sweep is killed, its processes would live on. This comes before the slow imports."""
    sweep = os.environ.pop("PURESTEP_SWEEP_PID", None)
    if (sweep or "TORCHELASTIC_RUN_ID" in os.environ) and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if sweep and int(sweep) != os.getppid():  # It has ended already.
            sys.exit(1)


if __name__ == "__main__":
    sys.exit(main())
