"""`tfdpsc evaluate`."""

import sys

from tfdpsc.launch.cli.stages import stage_command

COMMAND = stage_command(
    "evaluate", "Trains if need be, chooses the threshold and evaluates.", "evaluate", inherits=True
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
