"""Chooses a trained model's threshold, and evaluates it.

Flags that are left out keep their values. It never trains.

Example:
    tfdpsc evaluate --output_dir=out --target_risk=0.1
"""

from tfdpsc.launch.command import TARGET_FLAGS, stage_command

COMMAND = stage_command("evaluate", __doc__, ("output_dir", *TARGET_FLAGS, "report_by"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
