"""Runs many commands in real processes, each a fork, so that TensorFlow is imported only once."""

import json
import os
import sys

from tfdpsc.components import checks


def serve(attempt):
    """Calls `attempt` in a child for each line of JSON arguments, and prints its exit status."""
    checks.is_about_to_spend = lambda run: False  # A rehearsal's writes would be counted.
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 99
            os.dup2(2, 1)
            try:
                status = attempt(*json.loads(line))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            sys.stdout.flush()
            os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
