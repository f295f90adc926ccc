"""Goes from data to a pushed model that rejects. By default: the embedded digits at epsilon 3.

Example:
    tfdpsc run --data=patients.csv --label=readmitted --epsilon=3 --output_dir=out
"""

from tfdpsc.launch.command import DATA_FLAGS, TARGET_FLAGS, stage_command

COMMAND = stage_command("run", __doc__, (*DATA_FLAGS, *TARGET_FLAGS, "dry_run"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
