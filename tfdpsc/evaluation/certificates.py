"""Measures what certificates promise, and says whether labelled rows contradict them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.evaluation.outcomes import Outcomes, Share
from tfdpsc.evaluation.tables import percent


def check(
    certificates: Sequence[Mapping[str, Any]],
    subgroups: Sequence[np.ndarray],
    outcomes: Outcomes,
    false_alarm: float,
) -> list[dict[str, Any]]:
    """Returns each certificate with its `measured` figure, 95% `interval` and `contradicted`.

    Each person counts once, as in the certificate. If all of them are true, any is contradicted
    with a chance of at most `false_alarm`.

    Args:
        certificates: As the privacy report lists them.
        subgroups: For each, a mask of the rows that it speaks of.
        outcomes: Labelled rows that calibration has not seen.
        false_alarm: Shared evenly among the certificates.
    """
    outcomes, checks = outcomes.by_person(), []
    for certificate, rows in zip(certificates, subgroups, strict=True):
        share, bound = _measured(certificate, outcomes, rows), certificate["bound"]
        low, high = share.interval(2 * false_alarm / len(certificates))  # Only one end is tested.
        is_floor = certificate["kind"] == "precision"
        checks.append(
            {
                **certificate,
                "measured": share.value,
                "interval": list(share.interval()),
                "contradicted": high < bound if is_floor else low > bound,
            }
        )
    return checks


def finding_of(check: Mapping[str, Any], unit: str) -> str:
    """Says what was measured for one certificate, in its unit."""
    if check["measured"] is None:
        return "no rows to measure it on"
    low, high = map(percent, check["interval"])
    counted = ", counting each person once" if unit == "person" else ""
    return f"{percent(check['measured'])} (95% interval {low} to {high}){counted}"


def _measured(certificate: Mapping[str, Any], outcomes: Outcomes, rows: np.ndarray) -> Share:
    accepted, right = outcomes.accepted, outcomes.is_right
    if certificate["kind"] == "risk":
        return outcomes.share(~right, rows & accepted)
    index = outcomes.classes.index(certificate["class"])
    if certificate["kind"] == "class_risk":
        return outcomes.share(accepted & ~right, rows & (outcomes.labels == index))
    return outcomes.share(right, rows & accepted & (outcomes.answers == index))
