"""Trains teachers on shards of the private data, and ships a student that rejects.

The teachers label --public_data through noise. --model and the training flags are the student's.

Example:
    tfdpsc pate --data=patients.csv --public_data=open.csv --label=readmitted --output_dir=out
"""

from tfdpsc.components.settings import peel
from tfdpsc.errors import InputError
from tfdpsc.launch import command
from tfdpsc.launch.command import Command, Group, Options, Output
from tfdpsc.privacy.settings import Voting

_NOT_FOR_PATE = (
    *("noise_multiplier", "sampling", "l2_norm_clip", "clip_quantile", "max_rows_per_group"),
    *("ensemble_size", "ensemble_mode", "sn_coverages"),
)


def _act(output: Output, options: Options) -> None:
    from tfdpsc.launch import stages

    if "public_data" not in options:
        raise InputError("--public_data is missing. Give public inputs for the teachers to label.")
    voting, others = peel(Voting, options)
    stages.perform("run", output, others, voting=voting)


_STUDENT = [Group(kind, without=_NOT_FOR_PATE) for kind in command.ON_ONE_DEVICE]
_GROUPS = [command.FOLDER, Group(Voting), *_STUDENT, command.DEVICE]
COMMAND = Command("pate", __doc__, _GROUPS, _act, (*command.DATA_FLAGS, "public_data", "teachers"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
