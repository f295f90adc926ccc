"""`tfdpsc export`."""

import sys

from tfdpsc.launch.stages import stage_command

COMMAND = stage_command(
    "export", "Evaluates a trained model, then exports and pushes.", "export", inherits=True
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
