"""`tfdpsc pate`."""

import sys

from tfdpsc.components.settings import Settings, peel
from tfdpsc.data.source import Source
from tfdpsc.launch.command import Command, Group, Options, require
from tfdpsc.launch.stages import DEVICE, Output, run_stage
from tfdpsc.pate.settings import Voting

_NOT_FOR_PATE = (
    *("noise_multiplier", "sampling", "l2_norm_clip", "clip_quantile", "max_rows_per_group"),
    *("ensemble_size", "ensemble_mode", "sn_coverages"),
)


def _act(options: Options) -> None:
    require(options, "public_data", "public inputs for the teachers to label")
    voting, others = peel(Voting, options)
    run_stage("export", False, others, voting=voting)


COMMAND = Command(
    "pate",
    "Trains teachers on shards of the private data, has them label --public_data through noise, "
    "and ships a student that rejects. --model and the training flags describe the student.",
    [
        Group(Output, without=("dry_run",)),
        Group(Voting),
        Group(Source),
        *(
            Group(group, without=_NOT_FOR_PATE)
            for name, group in Settings.groups().items()
            if name != "distribution"
        ),
        DEVICE,
    ],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
