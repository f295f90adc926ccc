"""Lets the served model learn from new people, at no further cost in epsilon.

Whoever has paid already is left out. The result is pushed as the next version, unless it is clearly
worse. Flags that are left out keep their values. With --calibration_data in place of --data, the
weights stay and only the thresholds are new.

Example:
    tfdpsc update --output_dir=out --data=second_quarter.csv
"""

from tfdpsc.launch.command import stage_command

COMMAND = stage_command("update", __doc__, ("output_dir", "data", "calibration_data", "dry_run"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
