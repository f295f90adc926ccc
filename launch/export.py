"""Evaluates a trained model, then exports and pushes it.

Flags that are left out keep their values. It never trains.

Example:
    tfdpsc export --output_dir=out --target_coverage=0.9
"""

from tfdpsc.launch.command import TARGET_FLAGS, stage_command

COMMAND = stage_command("export", __doc__, ("output_dir", *TARGET_FLAGS, "min_accuracy"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
