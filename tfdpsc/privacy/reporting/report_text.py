"""The privacy report as plain text.

Verification renders a shipped report again and compares the bytes. So the text of a released
format never changes: new words need a new key in the report, or a new format version.
"""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import Aggregation

_SAMPLERS = {
    "poisson": "Poisson sampling",
    "fixed": "Batches of one size, without replacement,",
    "shuffle": "Shuffled epochs, with no amplification,",
}
# Format 1 could declare a random part of the private file public, in these words.
_UNPROTECTED = "the {} split: its records have NO protection"


def name_accountant(accountant: str, renyi_fallback: bool) -> str:
    """Names the accountant behind a figure, and any bound that stood in for it."""
    return f"{accountant} accountant" + (", falling back on rdp" if renyi_fallback else "")


def exclusions(report: Mapping[str, Any]) -> list[str]:
    """Returns a sentence for each split whose protection was taken off."""
    return [
        f"The stated ε does NOT cover the records of the {split} split, which was declared "
        "public. If it was drawn from the private file, any record may be among them."
        for split in ("calibration", "test")
        if _UNPROTECTED.format(split) in report["public"]
    ]


def render_text(report: Mapping[str, Any]) -> str:
    """Says in words what a sealed `privacy.json` holds."""
    sections = {
        "Guarantee": _guarantee(report),
        "Training": _training(report),
        "Spends in this model": _spends(report["spends"]),
        "Other spends in the ledger": _spends(report["other_spends"]),
        "Rejection": _selection(report["selection"], report["unit"]),
        "Taken as public": report["public"],
        "Not covered": report["not_covered"],
        "Versions": [", ".join(f"{name} {v}" for name, v in report["versions"].items())],
    }
    blocks = ["PRIVACY REPORT" if report["privacy"]["private"] else "PRIVACY REPORT: NOT PRIVATE"]
    for title, lines in sections.items():
        bullets = [
            textwrap.fill(
                line, 96, break_on_hyphens=False, initial_indent="  - ", subsequent_indent="    "
            )
            for line in lines
        ]
        if bullets:
            blocks.append("\n".join([title, *bullets]))
    if statement := report["tensorflow_privacy_statement"]:
        blocks.append(f"{_preface(report)}\n\n{textwrap.indent(statement.rstrip(), '    ')}")
    return "\n\n".join(blocks) + "\n"


def _preface(report: Mapping[str, Any]) -> str:
    if report["format_version"] == 1:
        return (
            "tensorflow-privacy's statement on the training steps alone. Batches here are true\n"
            "Poisson samples, so its Poisson line is the one that applies."
        )
    return (
        "From tensorflow-privacy's statement on the training steps alone. Each of its examples is\n"
        f"one {report['unit']}, and its assumption (*) holds: batches are true Poisson samples."
    )


def _epsilon(value: float | None) -> str:
    return "unbounded" if value is None else f"{value:g}"


def _guarantee(report: Mapping[str, Any]) -> list[str]:
    privacy = report["privacy"]
    if not privacy["private"]:
        cause = "a seeded generator" if report["training"]["insecure_seed"] else "no noise"
        return [f"None. This model was trained with {cause}, and may reveal its training data."]
    accountant = name_accountant(privacy["accountant"], privacy.get("renyi_fallback", False))
    figures = [f"{name} {_epsilon(e)}" for name, e in report["epsilon_by_accountant"].items()]
    claim = (
        f"This model is differentially private with ε = {privacy['epsilon']:g} and "
        f"δ = {privacy['delta']:g} ({accountant})."
    )
    unit = f"Unit of privacy: one {report['unit']}. Adjacency: {report['adjacency']}."
    totals = [
        f"With all other spends in its ledger, ε is {_epsilon(privacy['ledger_epsilon'])}.",
        f"ε by accountant: {', '.join(figures)}.",
    ]
    if report["format_version"] == 1:
        return [claim, unit, *totals]
    if report["pld_falls_back"]:
        totals[-1] += " pld cannot count all of these spends, and falls back on rdp for those."
    return [claim, *exclusions(report), unit, *_neighbours(report), *totals]


def _neighbours(report: Mapping[str, Any]) -> list[str]:
    if report["sampler"] == "fixed":
        return []
    unit, epsilon = report["unit"], report["replace_one_epsilon"]
    bound = "no ε was found" if epsilon is None else f"ε is at most {epsilon:g}"
    return [
        f"N is public. The claim compares this data with the same data in which one {unit} still "
        "counts in N and contributes nothing else.",
        f"For replacing one {unit} by any other, {bound} at the same δ (by group privacy, from "
        "the Rényi curves).",
    ]


def _training(report: Mapping[str, Any]) -> list[str]:
    if report["pate"]:
        return [
            f"PATE: {Aggregation(**report['pate'])}.",
            "These caps are charged in full, and the bound does not depend on the data. The "
            "student saw only public inputs and the noisy answers. No teacher is shipped.",
        ]
    privacy, training = report["privacy"], report["training"]
    clip = privacy["l2_norm_clip"]
    lines = [
        f"{_SAMPLERS[report['sampler']]} with q = {privacy['sampling_prob']:.6g} (expected batch "
        f"{privacy['expected_batch_size']:g}), noise multiplier σ = "
        f"{privacy['noise_multiplier']:.6g}, clip norm {'none' if clip is None else f'{clip:g}'}.",
        f"Steps charged per run: {training['steps_charged']}. Updates made: "
        f"{', '.join(map(str, training['updates']))}. Runs on the same data: {privacy['runs']}.",
    ]
    if share := training["statistic_share"]:
        lines.append(f"{share:.0%} of 1/σ² pays for a coverage count from each step's batch.")
    if quantile := training["clip_quantile"]:
        lines.append(
            f"Gradients are rescaled so that a share of {quantile:g} stays under the clip norm. "
            f"{training['clip_share']:.0%} of 1/σ² pays for that count."
        )
    return lines


def _spends(stored: Iterable[Mapping[str, Any]]) -> list[str]:
    return [
        f"{spend.purpose}: {spend.event}, on [{spend.part.low:.4g}, {spend.part.high:.4g}) of "
        f"split key {spend.part.partition[:8]}"
        for spend in map(Spend.from_json, stored)
    ]


def _selection(selection: Mapping[str, Any] | None, unit: str) -> list[str]:
    if selection is None:
        return []
    lines = [f"Method {selection['method']}; accepts a score up to {selection['threshold']:.6g}."]
    if selection["target_risk"] is None:
        return [*lines, f"Aimed at coverage {selection['target_coverage']:g}; no certified risk."]
    draw = "a random row of a new person" if unit == "person" else "a new record"
    return [
        *lines,
        f"Certified with confidence {selection['confidence']:g}: for {draw} from the calibration "
        f"data's distribution, an accepted answer is wrong with probability at most "
        f"{selection['target_risk']:g}.",
    ]
