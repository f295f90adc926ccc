"""The promises in a report's `selection`, and their words.

A certificate is `{"kind", "class", "subgroup", "bound"}`. Its kind is one of:

- `risk`: at most `bound` of the answers are wrong;
- `class_risk`: at most `bound` of the inputs whose true class is `class` get a wrong answer;
- `precision`: at least `bound` of the answers that name `class` are right.

With a `subgroup`, `{"column", "value"}`, it speaks of that subgroup's inputs alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any

KINDS = ("risk", "class_risk", "precision")


def certificate(
    kind: str, bound: float, name: str | None = None, subgroup: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns a certificate as it is stored. `name` is its class."""
    return {"kind": kind, "class": name, "subgroup": subgroup, "bound": bound}


def problems(selection: Mapping[str, Any]) -> Iterator[str]:
    """Yields the points on which a selection's certificates contradict it, or each other."""
    promises = selection["certificates"]
    if bool(promises) == (selection["target_coverage"] is not None):
        yield "it aims at both a coverage and a certificate, or at neither"
    if promises and not 0 < (selection["confidence"] or 0) < 1:
        yield "the certificates' confidence is not a probability"
    for one in promises:
        is_whole = one["kind"] in KINDS and (one["kind"] == "risk") == (one["class"] is None)
        if not (is_whole and 0 < one["bound"] < 1):
            yield "a certificate has an unknown kind, the wrong class or an impossible bound"
    if {p["bound"] for p in promises if p["kind"] == "risk"} != {selection["target_risk"]} - {None}:
        yield "the certified risk is not the target risk"
    by_class = any(one["class"] is not None or one["subgroup"] for one in promises)
    if by_class != (selection["rule"] != "threshold") or by_class != bool(
        selection["class_thresholds"]
    ):
        yield "the certificates are not of the kind that the stated rule gives"


def sentence(promise: Mapping[str, Any], unit: str) -> str:
    """Says what one certificate promises. `unit` is the report's: `record` or `person`."""
    draw = "a random row of a new person" if unit == "person" else "a new record"
    if subgroup := promise["subgroup"]:
        draw += f' in the subgroup "{subgroup["value"]}" of {subgroup["column"]}'
    name, bound = f'"{promise["class"]}"', f"{100 * promise['bound']:.6g}%"
    return {
        "risk": f"For {draw}, an answer is wrong at most {bound} of the time.",
        "class_risk": f"For {draw} whose true class is {name}, the model gives a wrong answer at "
        f"most {bound} of the time. A rejection is not a wrong answer.",
        "precision": f"For {draw}, the answer {name} is right at least {bound} of the time.",
    }[promise["kind"]]
