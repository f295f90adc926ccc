"""`tfdpsc run`."""

import sys

from tfdpsc.launch.stages import stage_command

COMMAND = stage_command(
    "run",
    "Goes from data to a pushed model that rejects. By default: the embedded digits at epsilon 3.",
    "export",
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
