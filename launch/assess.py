"""`tfdpsc assess`: measures a pushed model on new data. It spends and changes nothing."""

import dataclasses
import json
import os
import sys
from pathlib import Path

from tfdpsc.components.settings import Reporting, fill
from tfdpsc.data.source import READING_OPTIONS, Source
from tfdpsc.errors import UnmetError
from tfdpsc.launch.command import Command, Group, Options, require


@dataclasses.dataclass(frozen=True)
class Request:
    """The assessment.

    Attributes:
        output_dir: A finished run. Its serving folder alone is enough for most checks.
        data: New inputs, with or without labels. Where they have splits, the test split.
            Those with a label that the model does not know are measured as inputs to reject.
        version: The pushed version to measure. By default the newest.
        json: Print the figures as JSON, with the keys of summary.json.
    """

    output_dir: str
    data: str
    version: int | None = None
    json: bool = False


def _act(options: Options) -> None:
    folder = Path(require(options, "output_dir", "the folder of a finished run")).expanduser()
    require(options, "data", "the new inputs")
    from tfdpsc.components.run import Run
    from tfdpsc.evaluation import drift, tables
    from tfdpsc.launch import terminal
    from tfdpsc.serving import assessment
    from tfdpsc.serving.predictions import PushedVersion

    run = Run.find(folder) if os.access(folder / "pipeline", os.R_OK | os.X_OK) else None
    data = fill(Source, {"group_column": run and run.flags.get("group_column"), **options})
    model, calibration = PushedVersion(folder / "serving", options.get("version")), None
    if run and run.release and assessment.was_calibrated_by(model, run.release.spends.values()):
        calibration = run.holder("calibration").split("calibration")
    found = assessment.assess(model, data, options.get("report_by", ()), calibration)
    if options.get("json"):
        print(json.dumps(found.figures, indent=2))
    else:
        terminal.show_warnings(found.figures["warnings"])
        terminal.show_figures(found.figures, found.unit, f"Version {found.version}")
        rows = [
            [drift.name_of(check), *(tables.percent(check[k]) for k in ("expected", "share"))]
            for check in found.figures["test"]["drift"]
            if check["column"] is None or max(check["share"], check["expected"] or 0) >= 0.001
        ]
        terminal.show_table(["Share of", "In calibration", "Now"], rows)
        print("", *found.notes, sep="\n")
    if found.alarms:
        raise UnmetError(" ".join(found.alarms))


COMMAND = Command(
    "assess",
    "Measures a pushed model on new data, for the data's owner. It spends and changes nothing. "
    "A contradicted certificate or clear drift gives status 3.",
    [
        Group(Request),
        Group(Reporting),
        Group(Source, only=("label", "group_column", *READING_OPTIONS)),
    ],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
