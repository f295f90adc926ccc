"""The privacy report as plain text.

Verification renders a shipped report again and compares the bytes. So the text of a shipped
format never changes: new words need a new key in the report, or a new format version.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfdpsc import upgrade
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import Aggregation

_SAMPLERS = {
    "poisson": "Poisson sampling",
    "fixed": "Batches of one size, without replacement,",
    "shuffle": "Shuffled epochs, with no amplification,",
}
_RULES = {
    "rule_in": "A class is answered where its lead is above its threshold.",
    "rule_out": "A class is ruled out where its lead is below its threshold, and an input is "
    "rejected where several are left.",
}
# The fact that a random part of the private file was declared public.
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
    is_private = report["privacy"]["private"]
    wording = upgrade.first_report_wording(report) or _wording(report)
    sections = {
        "Guarantee": _guarantee(report, wording),
        "Training": _training(report),
        "Spends in this model": _spends(report["spends"]),
        "Other spends in the ledger": _spends(report["other_spends"]),
        "Rejection": wording["rejection"],
        "Gate": _gate(report),
        "Updates": _updates(report),
        "Taken as public": report["public"],
        "Not covered": report["not_covered"],
        "Versions": _versions(report),
    }
    blocks = ["PRIVACY REPORT" if is_private else "PRIVACY REPORT: NOT PRIVATE"]
    if wording["opening"]:
        blocks.append(textwrap.fill(wording["opening"], 96, break_on_hyphens=False))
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
        blocks.append(f"{wording['preface']}\n\n{textwrap.indent(statement.rstrip(), '    ')}")
    return "\n\n".join(blocks) + "\n"


def _wording(report: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the passages whose words depend on the report's format."""
    fallback = " pld cannot count all of these spends, and falls back on rdp for those."
    return {
        "opening": in_plain_words(report),
        "exclusions": exclusions(report),
        "neighbours": _neighbours(report),
        "fallback": fallback if report["pld_falls_back"] else "",
        "rejection": _selection(report),
        "preface": "From tensorflow-privacy's statement on the training steps alone. Each of its "
        f"examples is\none {report['unit']}, and its assumption (*) holds: batches are true "
        "Poisson samples.",
    }


def in_plain_words(report: Mapping[str, Any]) -> str:
    """The opening paragraph, for a reader who knows nothing of differential privacy."""
    privacy, unit, selection = report["privacy"], report["unit"], report["selection"]
    if not privacy["private"]:
        parts = ["This model has no privacy protection. Guard it as you would the data itself."]
    else:
        factor = f"{math.exp(privacy['epsilon']):,.1f}" if privacy["epsilon"] < 14 else "millions"
        change = "replaced by another" if report["sampler"] == "fixed" else "left unused"
        parts = [
            f"This model was made from {report['num_examples']:,} "
            f"{'people' if unit == 'person' else 'records'}, with random noise that limits what it "
            f"can reveal about any one of them. Had one {unit} been {change}, any conclusion "
            f"drawn from the model would be at most a factor of about {factor} more or less "
            f"likely, give or take a chance of {privacy['delta']:g}. The nearer that factor is to "
            "1, the stronger the protection. It does not hide what is true of many people alike."
        ]
        parts += ["A person with several records is less protected."] * (unit == "record")
        parts += ["Some records are NOT protected: see below."] * any(
            "NO protection" in fact for fact in report["public"]
        )
        if privacy["ledger_epsilon"] != privacy["epsilon"]:
            parts.append("The same data had other uses, which add to what can be revealed.")
    if report.get("gate", {}).get("pushed_anyway"):
        parts.append("It FAILED the check that it is of use, and its owner pushed it anyway.")
    if selection is not None:
        parts.append("The model declines to answer where it is unsure, and a person should decide.")
        parts.append(
            f"What it promises about its answers is under Rejection, holds with "
            f"{100 * selection['confidence']:.6g}% confidence, and applies only to cases like "
            "those that it was calibrated on."
            if selection["certificates"]
            else "It makes no promise about how often its answers are right."
        )
    return " ".join(["In plain words:", *parts])


def _versions(report: Mapping[str, Any]) -> list[str]:
    lines = [", ".join(f"{name} {v}" for name, v in report["versions"].items() if v)]
    if used := report.get("libraries"):
        lines.append(
            f"The optimizer was from {used['optimizer']}, and the accounting from "
            f"{used['accounting']}. The noise and ε are the same with and without "
            "tensorflow-privacy."
        )
    return lines


def _epsilon(value: float | None) -> str:
    return "unbounded" if value is None else f"{value:g}"


def _guarantee(report: Mapping[str, Any], wording: Mapping[str, Any]) -> list[str]:
    privacy = report["privacy"]
    if not privacy["private"]:
        cause = "a seeded generator" if report["training"]["insecure_seed"] else "no noise"
        return [f"None. This model was trained with {cause}, and may reveal its training data."]
    accountant = name_accountant(privacy["accountant"], privacy.get("renyi_fallback", False))
    figures = [f"{name} {_epsilon(e)}" for name, e in report["epsilon_by_accountant"].items()]
    return [
        f"This model is differentially private with ε = {privacy['epsilon']:g} and "
        f"δ = {privacy['delta']:g} ({accountant}).",
        *wording["exclusions"],
        f"Unit of privacy: one {report['unit']}. Adjacency: {report['adjacency']}.",
        *wording["neighbours"],
        f"With all other spends in its ledger, ε is {_epsilon(privacy['ledger_epsilon'])}.",
        f"ε by accountant: {', '.join(figures)}.{wording['fallback']}",
    ]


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
    lines += [
        f"{steps} of those steps released the {name.replace('_', ' ')} in place of a gradient, "
        "with the same sampling, clipping and noise."
        for name, steps in training.get("means", {}).items()
    ]
    if share := training["statistic_share"]:
        lines.append(f"{share:.0%} of 1/σ² pays for a coverage count from each step's batch.")
    if quantile := training["clip_quantile"]:
        lines.append(
            f"Gradients are rescaled so that a share of {quantile:g} stays under the clip norm. "
            f"{training['clip_share']:.0%} of 1/σ² pays for that count."
        )
    return lines


def _gate(report: Mapping[str, Any]) -> list[str]:
    if (gate := report.get("gate")) is None:
        return []
    if not gate["problems"]:
        return ["Passed, on noisy or public figures alone."]
    return ["FAILED" + ", and pushed anyway" * gate["pushed_anyway"] + ".", *gate["problems"]]


def _updates(report: Mapping[str, Any]) -> list[str]:
    if "history" not in report:
        return []
    kinds = {"run": "Trained on", "update": "Updated from", "thresholds": "Calibrated anew on"}
    units = "people" if report["unit"] == "person" else "records"
    return [
        *(
            f"{kinds[one['kind']]} a file of {one['num_units']:,} {units}."
            for one in report["history"]
        ),
        f"A {report['unit']} that an earlier file held counts in N and is otherwise left out, so "
        "each pays once. The training above is the last, and ε covers them all.",
    ]


def _spends(stored: Iterable[Mapping[str, Any]]) -> list[str]:
    return [
        f"{spend.purpose}: {spend.event}, on [{spend.part.low:.4g}, {spend.part.high:.4g}) of "
        f"split key {spend.part.partition[:8]}"
        for spend in map(Spend.from_json, stored)
    ]


def _selection(report: Mapping[str, Any]) -> list[str]:
    if (selection := report["selection"]) is None:
        return []
    lines = [f"Method {selection['method']}; accepts a score up to {selection['threshold']:.6g}."]
    if thresholds := selection["class_thresholds"]:
        lines.append(
            f"{_RULES[selection['rule']]} A class's lead is its logit less the largest other. The "
            f"thresholds, in the order of the classes: {', '.join(f'{t:.4g}' for t in thresholds)}."
        )
    if selection["recalibration"]:
        lines.append(
            "The log-odds are recalibrated with slope {:.4g} and intercept {:.4g}, from the same "
            "noisy release. That changes no decision.".format(*selection["recalibration"])
        )
    lines += conditions(selection)
    if selection["target_coverage"] is not None:
        lines.append(f"Aimed at coverage {selection['target_coverage']:g}; no certified risk.")
    if not (promises := selection["certificates"]):
        return lines
    lines.append(
        f"Certified with confidence {selection['confidence']:g}, all together, for inputs from "
        "the calibration data's distribution:"
    )
    lines += [sentence(promise, report["unit"]) for promise in promises]
    if any(promise["subgroup"] for promise in promises):
        lines.append("An input that is in none of these subgroups has no certificate.")
    return lines


KINDS = ("risk", "class_risk", "precision", "set_coverage")
FLOORS = ("precision", "set_coverage")  # The others' bounds are ceilings.
_SHARES = {
    None: "",
    "calibration": " That needs the classes to be as common as in the calibration data.",
    "declared": " That needs the classes to be as common as was declared.",
}


def certificate(
    kind: str, bound: float, name: str | None = None, subgroup: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns a certificate as it is stored. `name` is its class."""
    return {"kind": kind, "class": name, "subgroup": subgroup, "bound": bound}


def problems(selection: Mapping[str, Any]) -> Iterator[str]:
    """Yields the points on which a selection's certificates contradict it, or each other."""
    promises = selection["certificates"]
    of_answers = [one for one in promises if one["kind"] != "set_coverage"]
    has_stakes = selection.get("costs") or selection.get("class_shares")
    if bool(of_answers or selection.get("costs")) == (selection["target_coverage"] is not None):
        yield "it aims at both a coverage and a certificate, or at neither"
    if (of_answers == promises) != (selection.get("set_threshold") is None):
        yield "there are candidates without a certificate, or the reverse"
    if promises and not 0 < (selection["confidence"] or 0) < 1:
        yield "the certificates' confidence is not a probability"
    for one in promises:
        needs_class = one["kind"] in ("class_risk", "precision")
        is_whole = one["kind"] in KINDS and needs_class == (one["class"] is not None)
        if not (is_whole and 0 < one["bound"] < 1):
            yield "a certificate has an unknown kind, the wrong class or an impossible bound"
    if {p["bound"] for p in promises if p["kind"] == "risk"} != {selection["target_risk"]} - {None}:
        yield "the certified risk is not the target risk"
    by_class = any(one["class"] is not None or one["subgroup"] for one in of_answers)
    has_thresholds = selection["rule"] in ("rule_in", "rule_out")
    is_suited = by_class == has_thresholds or (has_thresholds and has_stakes)
    if not is_suited or has_thresholds != bool(selection["class_thresholds"]):
        yield "the certificates are not of the kind that the stated rule gives"


def conditions(selection: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each of the temperature, class shares and costs that there are."""
    if temperature := selection.get("temperature"):
        yield f"The logits are divided by {temperature:.4g}, from the same noisy release."
    if shares := selection.get("class_shares"):
        listed = ", ".join(f'"{name}" {100 * share:.4g}%' for name, share in shares.items())
        yield f"The probabilities and estimates are for these declared class shares: {listed}."
    if costs := selection.get("costs"):
        yield (
            f"Aimed at the least cost. A rejection costs {costs['reject']:g}, and a wrong answer, "
            f"in the order of the true classes: {', '.join(f'{c:g}' for c in costs['errors'])}."
        )


def sentence(promise: Mapping[str, Any], unit: str) -> str:
    """Says what one certificate promises. `unit` is the report's: `record` or `person`."""
    draw = "a random row of a new person" if unit == "person" else "a new record"
    if cap := promise.get("rows_per_person"):
        draw = f"a new row (counting at most {cap} for one person)"
    if subgroup := promise["subgroup"]:
        draw += f' in the subgroup "{subgroup["value"]}" of {subgroup["column"]}'
    name, bound = f'"{promise["class"]}"', f"{100 * promise['bound']:.6g}%"
    return {
        "risk": f"For {draw}, an answer is wrong at most {bound} of the time.",
        "class_risk": f"For {draw} whose true class is {name}, the model gives a wrong answer at "
        f"most {bound} of the time. A rejection is not a wrong answer.",
        "precision": f"For {draw}, the answer {name} is right at least {bound} of the time.",
        "set_coverage": f"For {draw}, the candidates hold the true class at least {bound} of the "
        "time. This promise has the stated confidence on its own, apart from any other.",
    }[promise["kind"]] + _SHARES[promise.get("shares")]
