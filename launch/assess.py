"""Measures a pushed model on new data, for the data's owner. It spends and changes nothing.

A contradicted certificate or clear drift gives status 3.

Example:
    tfdpsc assess --output_dir=out --data=new.csv
"""

import dataclasses
import os
from pathlib import Path

from tfdpsc.components.settings import Reporting, fill
from tfdpsc.data.source import READING_OPTIONS, Source
from tfdpsc.errors import UnmetError
from tfdpsc.evaluation.tables import Figures, percent, with_interval
from tfdpsc.files import json_text
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say, show_answers, show_table, show_tables

_POINTS = "{:+.1f} ({:+.1f}, {:+.1f})"


@dataclasses.dataclass(frozen=True)
class AssessFlags:
    """The assessment.

    Attributes:
        output_dir: A finished run. Its serving folder alone is enough for most checks.
        data: New inputs, with or without labels. Where they have splits, the test split.
            Those with a label that the model does not know are measured as inputs to reject.
        version: The pushed version to measure. By default the newest.
        against: Another pushed version, to compare it with on the same rows.
        json: Print the figures as JSON, with the keys of summary.json.
    """

    output_dir: str
    data: str
    version: int | None = None
    against: int | None = None
    json: bool = False


def _act(flags: AssessFlags, options: Options) -> None:
    from tfdpsc.components.run import Run
    from tfdpsc.serving import assessment
    from tfdpsc.serving.predictions import PushedVersion

    folder = Path(flags.output_dir).expanduser()
    run = Run.find(folder) if os.access(folder / "pipeline", os.R_OK | os.X_OK) else None
    people = run and run.flags.get("group_column")
    data = fill(Source, {"data": flags.data, "group_column": people, **options})
    model, calibration = PushedVersion(folder / "serving", flags.version), None
    if run and run.release and assessment.was_calibrated_by(model, run.spends.values()):
        calibration = run.holder("calibration").split("calibration")
    report = assessment.assess(model, data, options.get("report_by", ()), calibration)
    figures = report.figures
    if flags.against is not None:
        other = PushedVersion(folder / "serving", flags.against)
        figures["comparison"] = assessment.compare(model, other, data, options.get("report_by", ()))
    if flags.json:
        print(json_text(figures))
    else:
        for warning in figures["warnings"]:
            say(f"Warning: {warning}\n")
        show_answers(figures["test"], report.unit, f"Version {report.version}")
        show_tables(figures)
        if unknown := figures["test"].get("unknown_labels"):
            _show_unknown_labels(unknown)
        rows = [
            [assessment.name_of(check), percent(check["expected"]), percent(check["share"])]
            for check in figures["test"]["drift"]
            if check["column"] is None or max(check["share"], check["expected"] or 0) >= 0.001
        ]
        show_table(["Share of", "In calibration", "Now"], rows)
        say("\n".join(["", *report.notes]))
        if flags.against is not None:
            _show_comparison(report.version, figures["comparison"], assessment.FIGURES)
    if report.alarms:
        raise UnmetError(" ".join(report.alarms))


def _show_unknown_labels(unknown: Figures) -> None:
    say(
        f"\nOf {unknown['count']:,} inputs whose labels it does not know, it rejects "
        f"{with_interval(unknown, 'rejected')}, and of the others "
        f"{with_interval(unknown, 'known_rejected')}. Rejecting as many of the others:"
    )
    rows = (
        [name, percent(s["rejected"]), f"{s['auroc']:.3f}", percent(s["selective_accuracy"])]
        for name, s in unknown["scores"].items()
    )
    show_table(["Score", "Unknown rejected", "AUROC, unknown against known", "Right answers"], rows)


def _show_comparison(version: int, paired: Figures, titles: Figures) -> None:
    parts = {"All rows": paired["overall"]}
    for column, groups in [("Class", paired["per_class"]), *paired["subgroups"].items()]:
        parts |= {f"{column}: {name}": figures for name, figures in groups.items()}
    rows = [
        [name, one["count"], percent(one["changed"])]
        + [one[key] and _POINTS.format(*(100 * x for x in one[key])) for key in titles]
        for name, one in parts.items()
    ]
    say(f"\nVersion {version} less version {paired['against']}, in points, with 95% intervals:")
    show_table(["", "Rows", "Changed", *titles.values()], rows)


_READING = Group(Source, only=("label", "group_column", *READING_OPTIONS))
COMMAND = Command("assess", __doc__, [Group(AssessFlags), Group(Reporting), _READING], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
