"""`tfdpsc evaluate`."""

import sys

from tfdpsc.launch.stages import stage_command

COMMAND = stage_command(
    "evaluate", "Chooses a trained model's threshold and evaluates.", "evaluate", inherits=True
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
