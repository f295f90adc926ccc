"""Trains privately, and stops before calibration.

Example:
    tfdpsc train --data=patients.csv --label=readmitted --epsilon=3 --output_dir=out
"""

from tfdpsc.launch.command import DATA_FLAGS, stage_command

COMMAND = stage_command("train", __doc__, (*DATA_FLAGS, "dry_run"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
