"""The tables and phrases that the terminal, a notebook and the pages share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tfdpsc.errors import printable

if TYPE_CHECKING:
    from tfdpsc.privacy.report import Privacy

Figures = Mapping[str, Any]
GAIN = "{:+.2f} ({:+.2f} to {:+.2f})"  # In skill, with its interval.
_MOST_OPTION_CLASSES = 4


class TextTable(NamedTuple):
    """A header, and rows of as many cells."""

    header: list[str]
    rows: list[list[str]]


def percent(value: float | None) -> str:
    """Writes a share, or a dash for a share of nothing."""
    return "–" if value is None else f"{value:.1%}"


def with_interval(figures: Figures, name: str, digits: int = 0) -> str:
    """Writes a share and its 95% interval, as `81.2% (79.0–83.1)`, or with `digits` a number."""
    if figures.get(name) is None:
        return "–"
    interval = figures["intervals"].get(name, ())
    ends = "–".join(f"{end:.{digits}f}" if digits else f"{100 * end:.1f}" for end in interval)
    value = f"{figures[name]:.{digits}f}" if digits else percent(figures[name])
    return f"{value} ({ends})" if ends else value


def against_baseline(test: Figures, per_class: Mapping[str, Figures]) -> TextTable:
    """Sets the model's figures beside those of always answering the largest class."""
    largest, base = test["majority_class"], test["majority_accuracy"]
    present = sum(row["count"] > 0 for row in per_class.values())
    rows = [
        ["Inputs answered", with_interval(test, "coverage"), percent(1)],
        ["Answers that are right", with_interval(test, "selective_accuracy"), percent(base)],
    ]
    if (positive := test["positive_class"]) is not None:
        (negative,) = per_class.keys() - {positive}
        for title, name in (("Sensitivity", positive), ("Specificity", negative)):
            cell = with_interval(per_class[name], "sensitivity")
            rows.append([f"{title}: true {name!r} answered so", cell, percent(name == largest)])
        for title, name in (("PPV", positive), ("NPV", negative)):
            cell = with_interval(per_class[name], "precision")
            constant = percent(base if name == largest else None)
            rows.append([f"{title}: answers {name!r} that are right", cell, constant])
    balanced = percent(test["balanced_accuracy"])
    brier, constant_brier = (with_interval(test, name, 4) for name in ("brier", "constant_brier"))
    rows += [
        ["Accuracy with no rejection", with_interval(test, "accuracy"), percent(base)],
        ["Balanced accuracy with no rejection", balanced, percent(1 / present)],
        ["AUROC", with_interval(test, "auroc", 3), "0.500"],
        ["Brier score (lower is better)", brier, constant_brier],
    ]
    return TextTable(["Figure", "This model", f"Always {largest!r}"], rows)


def of_classes(per_class: Mapping[str, Figures]) -> TextTable:
    """Shows what became of each true class's rows, and how often its name is the right answer."""
    rows = [
        [
            *(name, f"{row['count']:,}", with_interval(row, "sensitivity")),
            with_interval(row, "wrong"),
            percent(None if row["coverage"] is None else 1 - row["coverage"]),
            with_interval(row, "precision"),
        ]
        for name, row in per_class.items()
    ]
    header = ["True class", "Rows", "Right answer", "Wrong answer", "Rejected", "Precision"]
    return TextTable(header, rows)


def of_subgroups(column: str, subgroups: Mapping[str, Figures], positive: str | None) -> TextTable:
    """Shows each subgroup's coverage and, where there are labels, its errors."""
    shown = {"coverage": "Answered"}
    if any("selective_error" in row for row in subgroups.values()):
        shown["selective_error"] = "Answers wrong"
        if positive is not None:
            shown["sensitivity"] = f"True {positive!r} found"
    rows = [
        [name, f"{row['count']:,}", *(with_interval(row, key) for key in shown)]
        for name, row in subgroups.items()
    ]
    return TextTable([column, "Rows", *shown.values()], rows)


def of_options(options: Sequence[Figures]) -> TextTable:
    """Lists the operating points, with each class's errors if the classes are few."""
    names = [*(options[0]["class_errors"] or ())]
    if len(names) > _MOST_OPTION_CLASSES or not all(row["class_errors"] for row in options):
        names = []
    header = ["Flag", "Answered", "Referred\nin 1,000", "Wrong\nanswers"]
    rows = [
        [
            *(row["flags"], percent(row["coverage"]), str(row["referrals_per_1000"])),
            *map(percent, [row["risk"], *(row["class_errors"][name] for name in names)]),
        ]
        for row in options
    ]
    return TextTable([*header, *(f"Wrong on\n{name!r}" for name in names)], rows)


def finding_of(check: Mapping[str, Any], unit: str) -> str:
    """Says what was measured for one certificate, in its unit."""
    if check["measured"] is None:
        return "no rows to measure it on"
    low, high = map(percent, check["interval"])
    counted = ", counting each person once" * (unit == "person" and "rows_per_person" not in check)
    counted += ", at the declared class shares" * (check.get("shares") == "declared")
    return f"{percent(check['measured'])} (95% interval {low} to {high}){counted}"


def of_history(report: Figures) -> TextTable:
    """Lists the steps that led to a model, from its privacy report. A first run has none."""
    kinds = {"run": "Training", "update": "An update", "thresholds": "New thresholds"}
    steps, rows = report.get("history", ()), []
    for step in steps if len(steps) > 1 else ():
        gain = "–"
        if comparison := step["comparison"]:
            gain = GAIN.format(*comparison["gain"])
            gain += f" on version {comparison['against']}" if comparison["against"] else ""
        version = str(step["version"] or ("This one" if step is steps[-1] else "Not pushed"))
        rows.append([version, kinds[step["kind"]], f"{step['num_units']:,}", gain])
    units = "People" if report.get("unit") == "person" else "Records"
    return TextTable(["Version", "Made by", units, "Gain in skill (95% interval)"], rows)


def cell_text(value: object) -> str:
    """Returns a value for people to read. None is a dash, and a float has four decimals."""
    if value is None:
        return "–"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def escape_formula(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula. Plain numbers stay as they are."""
    is_number = cell.lstrip("+-").replace(".", "", 1).isdecimal()
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number
    return f"'{cell}" if is_formula else cell


def plan_text(privacy: "Privacy", updates: int | None = None) -> str:
    """Describes the noise, the steps and the batches of DP-SGD, and any early stop."""
    clip = "none" if privacy.l2_norm_clip is None else f"{privacy.l2_norm_clip:g}"
    runs = f" × {privacy.runs} runs" * (privacy.runs > 1)
    is_cut_short = updates is not None and updates < privacy.steps
    held = f". All steps were charged, and the model holds {updates} updates" * is_cut_short
    return (
        f"noise multiplier σ = {privacy.noise_multiplier:.5g}, {privacy.steps} steps{runs}, "
        f"expected batch {privacy.expected_batch_size:g} (q = {privacy.sampling_prob:.4g}), "
        f"clip norm {clip}{held}"
    )


def listing(title: str, facts: Mapping[str, str]) -> str:
    """Writes a title, and under it a line for each fact."""
    return printable("\n  ".join([title, *(f"{k}: {text}" for k, text in facts.items() if text)]))


def aims(selection: Figures, classes: Sequence[str]) -> Iterator[str]:
    """Says what a rule was chosen for, beside its certificates."""
    if coverage := selection["target_coverage"]:
        yield f"The model aims to answer {percent(coverage)} of inputs."
    if costs := selection.get("costs"):
        prices = zip(classes, costs["errors"], strict=True)
        yield (
            f"The model aims at the least cost. A rejection costs {costs['reject']:g}, and a wrong "
            f"answer, by the true class: {', '.join(f'“{name}” {c:g}' for name, c in prices)}."
        )
