"""The entry point of the `yeasayer` process."""

import atexit
import gc
import os
import sys
from contextlib import suppress

_GC_THRESHOLD = 20_000


def run_program() -> None:
    """Run the command line, and exit without destroying the imported modules.

    With torch and transformers, that takes seconds. Threads are still joined, and exit handlers
    still run: they run in reverse order, so this one is registered before any import.
    """
    exit_code: object = None

    @atexit.register
    def exit_process() -> None:
        # After an exception or a failed flush, the interpreter reports it and sets the exit code.
        if isinstance(exit_code, int):
            with suppress(OSError, ValueError):
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os._exit(exit_code)

    # Imports create many objects and little garbage.
    gc.set_threshold(_GC_THRESHOLD)
    from yeasayer.cli import main

    try:
        main()
    except SystemExit as error:
        exit_code = error.code
        raise


if __name__ == "__main__":
    run_program()
