"""The promises in a report's `selection`, and their words.

A certificate is `{"kind", "class", "subgroup", "bound"}`. Its kind is one of:

- `risk`: at most `bound` of the answers are wrong;
- `class_risk`: at most `bound` of the inputs whose true class is `class` get a wrong answer;
- `precision`: at least `bound` of the answers that name `class` are right.

With a `subgroup`, `{"column", "value"}`, it speaks of that subgroup's inputs alone.
"""

from collections.abc import Mapping
from typing import Any

KINDS = ("risk", "class_risk", "precision")


def certificate(
    kind: str, bound: float, name: str | None = None, subgroup: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Returns a certificate as it is stored. `name` is its class."""
    return {"kind": kind, "class": name, "subgroup": subgroup, "bound": bound}


def certificates_of(selection: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the certificates of a report's `selection`, of any format."""
    if selection is None:
        return []
    if "certificates" in selection:
        return selection["certificates"]
    return [certificate("risk", selection["target_risk"])] if selection["target_risk"] else []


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
