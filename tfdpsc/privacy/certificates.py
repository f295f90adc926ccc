"""The promises in a report's `selection`, and their words.

A certificate is `{"kind", "class", "subgroup", "bound"}`. Its kind is one of:

- `risk`: at most `bound` of the answers are wrong;
- `class_risk`: at most `bound` of the inputs whose true class is `class` get a wrong answer;
- `precision`: at least `bound` of the answers that name `class` are right;
- `set_coverage`: the candidates hold the true class for at least `bound` of the inputs.

With a `subgroup`, `{"column", "value"}`, it speaks of that subgroup's inputs alone.
With `rows_per_person`, it speaks of rows, of which so many at most count for one person.
With `shares`, it depends on how common the classes are: `declared` or as in `calibration`.
A shipped text is verified to the byte, so new words need a new key.
"""

from collections.abc import Iterator, Mapping
from typing import Any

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
