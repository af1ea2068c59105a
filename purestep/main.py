"""The command line: `python -m purestep.main`, or `purestep`."""

import atexit
import ctypes
import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout

from purestep.cli.output import Output
from purestep.cli.parser import parse_command_line
from purestep.utils.allocator import keep_freed_memory
from purestep.utils.console import describe_error, exit_status, log_to_standard_error
from purestep.utils.errors import Stopped, UserError
from purestep.utils.user_code import find_error_in_user_code

_PR_SET_PDEATHSIG = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, prints its result, and returns its exit status.

    Args:
        argv: the words after `purestep`. By default they are this process's arguments.
    """
    arguments = parse_command_line(sys.argv[1:] if argv is None else argv)
    _end_with_launcher()
    log_to_standard_error()
    # A program that calls `main` manages its memory itself.
    if arguments.command == "score" and argv is None:
        _skip_memory_cleanup()
    try:
        # Nothing that a command or the user's code prints may spoil the JSON on standard output.
        with redirect_stdout(sys.stderr):
            output: Output | None = arguments.run_command(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UserError, Stopped, OSError) as error:
        _report_error(error, as_json=arguments.json)
        return exit_status(error)
    if output is None:  # Only rank 0 reports.
        return 0
    is_printed = _try_to_print(output.as_json() if arguments.json else output.text)
    return output.status if is_printed else 2


def _report_error(error: BaseException, as_json: bool) -> None:
    # A message is enough for a mistake in the input, but a bug in the user's code needs its traceback.
    bug = find_error_in_user_code(error)
    if bug and not isinstance(bug, UserError | Stopped):
        traceback.print_exception(bug)
    print(f"purestep: {describe_error(error)}", file=sys.stderr)
    if as_json and os.environ.get("RANK", "0") == "0":
        _try_to_print(json.dumps({"error": describe_error(error)}))


def _try_to_print(text: str) -> bool:
    """Prints to standard output, and returns False if the text was lost, as on a full disk."""
    encoding = sys.stdout.encoding or "utf-8"  # A caption may not fit the locale.
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again at exit.
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has seen enough.
            print(f"purestep: Can't write to standard output: {describe_error(error)}", file=sys.stderr)
            return False
    return True


def _skip_memory_cleanup() -> None:
    """Saves a short command the time to search for cycles, and to hand back memory that it soon needs."""
    gc.disable()
    atexit.register(gc.freeze)  # Python searches once more at exit, even so.
    keep_freed_memory()


def _end_with_launcher() -> None:
    """Has Linux kill this process when the torchrun or the sweep that started it ends.

    Otherwise the process would outlive a killed launcher. This must come before the slow imports.
    """
    sweep_pid = os.environ.pop("PURESTEP_SWEEP_PID", None)
    if (sweep_pid or "TORCHELASTIC_RUN_ID" in os.environ) and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if sweep_pid and int(sweep_pid) != os.getppid():  # The sweep has ended already.
            sys.exit(1)


if __name__ == "__main__":
    sys.exit(main())
