"""`tfdpsc export`."""

import sys

from tfdpsc.launch.cli.stages import stage_command

COMMAND = stage_command(
    "export", "Does what is left to do, then exports and pushes.", "export", inherits=True
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
