"""The privacy report as plain text, and the promises in its `selection`.

Verification renders a shipped report again and compares the bytes. So the text of a shipped
format never changes: new words need a new key in the report, or a new format version.
"""

import functools
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import Aggregation

Report = Mapping[str, Any]
FLOORS = ("precision", "set_coverage")  # The other kinds of certificate have a ceiling as bound.
UNITS = {"person": "people", "record": "records"}
_SHARES = {
    None: "",
    "calibration": " That needs the classes to be as common as in the calibration data.",
    "declared": " That needs the classes to be as common as was declared.",
}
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
_PREFACE = (
    "From tensorflow-privacy's statement on the training steps alone. Each of its examples is\n"
    "one {}, and its assumption (*) holds: batches are true Poisson samples."
)
_FIRST_PREFACE = (
    "tensorflow-privacy's statement on the training steps alone. Batches here are true\n"
    "Poisson samples, so its Poisson line is the one that applies."
)
_AIMED = "Aimed at coverage {:g}; no certified risk."
_DRAWS = {"person": "a random row of a new person", "record": "a new record"}
# The fact that a random part of the private file was declared public.
_UNPROTECTED = "the {} split: its records have NO protection"


def name_accountant(accountant: str, renyi_fallback: bool) -> str:
    """Names the accountant behind a figure, and any bound that stood in for it."""
    return f"{accountant} accountant" + (", falling back on rdp" if renyi_fallback else "")


def exclusions(report: Report) -> list[str]:
    """Returns a sentence for each split whose protection was taken off."""
    return [
        f"The stated ε does NOT cover the records of the {split} split, which was declared "
        "public. If it was drawn from the private file, any record may be among them."
        for split in ("calibration", "test")
        if _UNPROTECTED.format(split) in report["public"]
    ]


def render_text(report: Report) -> str:
    """Says in words what a sealed `privacy.json` holds."""
    is_first, selection = report["format_version"] == 1, report["selection"]
    sections = {
        "Guarantee": _guarantee(report, is_first),
        "Training": _training(report),
        "Spends in this model": map(_spend, report["spends"]),
        "Other spends in the ledger": map(_spend, report["other_spends"]),
        "Rejection": () if selection is None else _rejection(selection, report["unit"], is_first),
        "Gate": _gate(report.get("gate")),
        "Updates": _updates(report) if "history" in report else (),
        "Taken as public": report["public"],
        "Not covered": report["not_covered"],
        "Versions": _versions(report),
    }
    fill = functools.partial(textwrap.fill, width=96, break_on_hyphens=False)
    blocks = ["PRIVACY REPORT" if report["privacy"]["private"] else "PRIVACY REPORT: NOT PRIVATE"]
    blocks += [] if is_first else [fill(in_plain_words(report))]
    for title, lines in sections.items():
        if bullets := [fill(x, initial_indent="  - ", subsequent_indent="    ") for x in lines]:
            blocks.append("\n".join([title, *bullets]))
    if statement := report["tensorflow_privacy_statement"]:
        blocks.append(_FIRST_PREFACE if is_first else _PREFACE.format(report["unit"]))
        blocks.append(textwrap.indent(statement.rstrip(), "    "))
    return "\n\n".join(blocks) + "\n"


def in_plain_words(report: Report) -> str:
    """The opening paragraph, for a reader who knows nothing of differential privacy."""
    privacy, unit, selection = report["privacy"], report["unit"], report["selection"]
    if not privacy["private"]:
        parts = ["This model has no privacy protection. Guard it as you would the data itself."]
    else:
        factor = f"{math.exp(privacy['epsilon']):,.1f}" if privacy["epsilon"] < 14 else "millions"
        change = "replaced by another" if report["sampler"] == "fixed" else "left unused"
        parts = [
            f"This model was made from {report['num_examples']:,} "
            f"{UNITS[unit]}, with random noise that limits what it "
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


def _versions(report: Report) -> Iterator[str]:
    yield ", ".join(f"{name} {v}" for name, v in report["versions"].items() if v)
    if used := report.get("libraries"):
        yield (
            f"The optimizer was from {used['optimizer']}, and the accounting from "
            f"{used['accounting']}. The noise and ε are the same with and without "
            "tensorflow-privacy."
        )


def _epsilon(value: float | None) -> str:
    return "unbounded" if value is None else f"{value:g}"


def _guarantee(report: Report, is_first: bool) -> Iterator[str]:
    privacy, unit = report["privacy"], report["unit"]
    if not privacy["private"]:
        cause = "a seeded generator" if report["training"]["insecure_seed"] else "no noise"
        yield f"None. This model was trained with {cause}, and may reveal its training data."
        return
    accountant = name_accountant(privacy["accountant"], privacy.get("renyi_fallback", False))
    headline = f"ε = {privacy['epsilon']:g} and δ = {privacy['delta']:g} ({accountant})"
    yield f"This model is differentially private with {headline}."
    yield from [] if is_first else exclusions(report)
    yield f"Unit of privacy: one {unit}. Adjacency: {report['adjacency']}."
    if not is_first and report["sampler"] != "fixed":
        epsilon = report["replace_one_epsilon"]
        bound = "no ε was found" if epsilon is None else f"ε is at most {epsilon:g}"
        yield (
            f"N is public. The claim compares this data with the same data in which one {unit} "
            "still counts in N and contributes nothing else."
        )
        yield (
            f"For replacing one {unit} by any other, {bound} at the same δ (by group privacy, "
            "from the Rényi curves)."
        )
    yield f"With all other spends in its ledger, ε is {_epsilon(privacy['ledger_epsilon'])}."
    figures = ", ".join(f"{n} {_epsilon(e)}" for n, e in report["epsilon_by_accountant"].items())
    fallback = " pld cannot count all of these spends, and falls back on rdp for those."
    yield f"ε by accountant: {figures}." + fallback * (not is_first and report["pld_falls_back"])


def _training(report: Report) -> Iterator[str]:
    if report["pate"]:
        yield f"PATE: {Aggregation(**report['pate'])}."
        yield (
            "These caps are charged in full, and the bound does not depend on the data. The "
            "student saw only public inputs and the noisy answers. No teacher is shipped."
        )
        return
    privacy, training = report["privacy"], report["training"]
    clip = privacy["l2_norm_clip"]
    yield (
        f"{_SAMPLERS[report['sampler']]} with q = {privacy['sampling_prob']:.6g} (expected batch "
        f"{privacy['expected_batch_size']:g}), noise multiplier σ = "
        f"{privacy['noise_multiplier']:.6g}, clip norm {'none' if clip is None else f'{clip:g}'}."
    )
    yield (
        f"Steps charged per run: {training['steps_charged']}. Updates made: "
        f"{', '.join(map(str, training['updates']))}. Runs on the same data: {privacy['runs']}."
    )
    for name, steps in training.get("means", {}).items():
        released = f"{steps} of those steps released the {name.replace('_', ' ')}"
        yield f"{released} in place of a gradient, with the same sampling, clipping and noise."
    if share := training["statistic_share"]:
        yield f"{share:.0%} of 1/σ² pays for a coverage count from each step's batch."
    if quantile := training["clip_quantile"]:
        yield (
            f"Gradients are rescaled so that a share of {quantile:g} stays under the clip norm. "
            f"{training['clip_share']:.0%} of 1/σ² pays for that count."
        )


def _gate(gate: Mapping[str, Any] | None) -> list[str]:
    if gate is None:
        return []
    if not gate["problems"]:
        return ["Passed, on noisy or public figures alone."]
    return ["FAILED" + ", and pushed anyway" * gate["pushed_anyway"] + ".", *gate["problems"]]


def _updates(report: Report) -> Iterator[str]:
    kinds = {"run": "Trained on", "update": "Updated from", "thresholds": "Calibrated anew on"}
    for one in report["history"]:
        yield f"{kinds[one['kind']]} a file of {one['num_units']:,} {UNITS[report['unit']]}."
    yield (
        f"A {report['unit']} that an earlier file held counts in N and is otherwise left out, so "
        "each pays once. The training above is the last, and ε covers them all."
    )


def _spend(stored: Mapping[str, Any]) -> str:
    spend = Spend.from_json(stored)
    where = f"[{spend.part.low:.4g}, {spend.part.high:.4g}) of split key {spend.part.partition[:8]}"
    return f"{spend.purpose}: {spend.event}, on {where}"


def _rejection(selection: Mapping[str, Any], unit: str, is_first: bool) -> Iterator[str]:
    yield f"Method {selection['method']}; accepts a score up to {selection['threshold']:.6g}."
    if is_first:
        yield (
            _AIMED.format(selection["target_coverage"])
            if selection["target_risk"] is None
            else f"Certified with confidence {selection['confidence']:g}: for {_DRAWS[unit]} from "
            "the calibration data's distribution, an accepted answer is wrong with probability at "
            f"most {selection['target_risk']:g}."
        )
        return
    if thresholds := selection["class_thresholds"]:
        yield (
            f"{_RULES[selection['rule']]} A class's lead is its logit less the largest other. The "
            f"thresholds, in the order of the classes: {', '.join(f'{t:.4g}' for t in thresholds)}."
        )
    if selection["recalibration"]:
        yield (
            "The log-odds are recalibrated with slope {:.4g} and intercept {:.4g}, from the same "
            "noisy release. That changes no decision.".format(*selection["recalibration"])
        )
    yield from conditions(selection)
    if selection["target_coverage"] is not None:
        yield _AIMED.format(selection["target_coverage"])
    if promises := selection["certificates"]:
        yield (
            f"Certified with confidence {selection['confidence']:g}, all together, for inputs from "
            "the calibration data's distribution:"
        )
        yield from (sentence(promise, unit) for promise in promises)
        if any(promise["subgroup"] for promise in promises):
            yield "An input that is in none of these subgroups has no certificate."


def certificate(
    kind: str, bound: float, name: str | None = None, subgroup: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns a certificate as it is stored. `sentence` says what each kind promises.

    `name` is its class. With a `subgroup`, `{"column", "value"}`, it speaks of those inputs alone.
    With `rows_per_person`, it speaks of rows, of which so many at most count for one person.
    With `shares`, it depends on how common the classes are: `declared` or as in `calibration`.
    """
    return {"kind": kind, "class": name, "subgroup": subgroup, "bound": bound}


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
    draw = _DRAWS[unit]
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
