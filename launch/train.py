"""`tfdpsc train`."""

import sys

from tfdpsc.launch.stages import stage_command

COMMAND = stage_command("train", "Trains privately, and stops before calibration.", "train")

if __name__ == "__main__":
    sys.exit(COMMAND.main())
