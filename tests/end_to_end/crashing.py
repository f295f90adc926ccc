"""Runs a command in a real process that dies at a chosen write.

Each line of input is a JSON [arguments, how, path fragment, nth match, before or after the write].
"""

import errno
import os
import signal
from pathlib import Path

from tests.forking import serve
from tfdpsc.launch.main import main


def attempt(arguments, how, fragment, nth, when):
    matches = 0

    def die():
        if how == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGINT)

    def guard(move):
        def guarded(source, target):
            nonlocal matches
            matches += fragment in str(target)
            is_due = matches == nth and fragment in str(target)
            if is_due and when == "before":
                die()
            moved = move(source, target)
            if is_due:
                die()
            return moved

        return guarded

    Path.replace, Path.rename = guard(Path.replace), guard(Path.rename)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return main(arguments)


if __name__ == "__main__":
    serve(attempt)
