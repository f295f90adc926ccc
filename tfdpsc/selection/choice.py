"""The choice of a rule for a target, and the operating points that a release offers. All is free.

Whoever sees several certified rules and picks one has made a search. So the options are a public
ladder of bounds, and each rung is tested at an equal part of 1 − confidence. All of their
certificates hold together, whichever is picked. The target that the release was made for was set
before anything was seen, so it keeps the whole level.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.selection import candidates, claims, people, rate_tests, recalibration
from tfdpsc.selection.noisy_counts import EDGES
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, layout_shares, rule_for
from tfdpsc.selection.settings import RULE_FLAGS, Target

LADDER = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_COVERAGES = (0.5, 0.8, 1.0)
_LEAST_COVERAGE = 0.05
_FEWEST_ROWS = 2


def require_enough(target: Target, records: Records, schema: Schema, noise: float) -> None:
    """Refuses, before any spend, a target that the calibration `records` cannot meet.

    `noise` is the noise multiplier of the whole release.
    """
    classes = schema.classes
    claims.Stakes.of(target, classes, np.ones(len(classes)))
    shares = layout_shares(target, len(classes))
    of_answers = claims.claims_of(target, classes, shares)
    if rule_for(target, len(classes)).READS_SCORE:
        rate_tests.require_enough_rows(target, people.chances(records, target, noise).sum(), noise)
        of_answers = []
    for wanted in filter(None, (of_answers, claims.set_claims(target, classes))):
        claims.require_enough(wanted, target, records, schema, noise, shares)


def choose(release: Release, target: Target, names: Sequence[str]) -> Decision:
    """Returns the option that the target selects or, if it is none, what `best_rule` does."""
    if _is_on_ladder(release, target):
        with contextlib.suppress(UnmetError):
            return _rung(release, target, names)
    return best_rule(release, target, names)


def best_rule(release: Release, target: Target, names: Sequence[str], rivals: int = 1) -> Decision:
    """Chooses the rule that meets the target, its probabilities and its candidates.

    Args:
        names: The scores that may be used, as `candidates.eligible` lists them.
        rivals: How many targets share 1 − confidence, this one among them.

    Raises:
        UnmetError: No rule meets the target. The message says what would.
    """
    if not release.covers(target):
        raise UnmetError(
            "An interrupted command had already made this calibration release, for another "
            "target. Run the command again to pay for one that covers this target."
        )
    classes, scores = release.classes, list(release.counts)
    rule = rule_for(target, len(classes))
    fields = rule.choose(release, target, names, rivals)
    promises, score = fields["certificates"], fields["score"]
    if target.has_costs:
        stakes = release.stakes(target)
        fields["costs"] = {"errors": stakes.error_costs.tolist(), "reject": stakes.reject_cost}
    offsets = np.zeros(2)
    if target.class_shares:
        stakes = release.stakes(target)
        fields["class_shares"] = dict(zip(classes, stakes.shares.tolist(), strict=True))
        offsets = np.log(stakes.weights)
    if candidates.logits_of(score, scores) == scores[0]:  # Only those were counted.
        if len(classes) == 2:
            fields |= recalibration.of_two(release.pooled["true"], float(offsets[1] - offsets[0]))
        else:
            fields["temperature"] = release.temperature
            fields["logit_offsets"] = offsets.tolist() if target.class_shares else None
    if wanted := claims.set_claims(target, classes):
        certified, of_sets = claims.certify(release, wanted, target)
        fields["set_threshold"] = float(EDGES[np.flatnonzero(certified[wanted[0]])[-1]])
        promises += of_sets
    if target.certify_by and release.subgroups:
        fields["subgroups"] = dataclasses.asdict(release.subgroups)
    for promise in promises:
        if release.rows_per_person:
            promise["rows_per_person"] = release.rows_per_person
        if promise["kind"] != "class_risk":
            promise["shares"] = "declared" if target.class_shares else "calibration"
    return Decision(
        method=candidates.method_of(score),
        target_coverage=target.coverage,
        target_risk=target.target_risk,
        confidence=target.confidence if promises else None,
        rule=rule.NAME,
        rows_per_person=release.rows_per_person,
        **fields,
    )


def offered(release: Release, target: Target, names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns summary.json's `options`, from the fewest answers to the most. All are free.

    They keep the target's confidence, subgroups and class shares. Where too few certify anything,
    some coverages are added, which promise nothing.
    """
    if not release.layouts:
        return []
    cleared = {name: getattr(Target(), name) for name in (*RULE_FLAGS, "target_set_coverage")}
    flag = _ladder_flag(release)
    rows: list[dict[str, Any]] = []
    for bound in LADDER:
        value: Any = bound if flag == "target_risk" else (str(bound),)
        # With more than two classes, declared shares rule a risk out.
        with contextlib.suppress(UnmetError, InputError):
            rung = dataclasses.replace(target, **{**cleared, flag: value})
            if _is_on_ladder(release, rung) and not (rows and rows[-1]["coverage"] == 1):
                rows.append(_row(_rung(release, rung, names), flag, bound))
    rows = [row for row in rows if row["coverage"] >= _LEAST_COVERAGE]
    if len(rows) < _FEWEST_ROWS and not (target.certify_by or target.class_shares):
        for coverage in _COVERAGES:
            decision = best_rule(release, Target(target_coverage=coverage), names)
            rows.append(_row(decision, "target_coverage", coverage))
    return sorted(rows, key=lambda row: row["coverage"])


def _ladder_flag(release: Release) -> str:
    has_classes = release.covers(Target(target_class_risk=("0.5",)))
    return "target_class_risk" if has_classes else "target_risk"


def _is_on_ladder(release: Release, target: Target) -> bool:
    """Whether all that the target certifies is the ladder's flag, with the ladder's bounds."""
    flag = _ladder_flag(release)
    if not release.layouts or [*target.bounds] != [flag] or target.bounds == release.made_for:
        return False
    if flag == "target_risk":
        return target.target_risk in LADDER
    bounds = claims.by_class(target, flag, release.classes).values()
    return len(bounds) == len(release.classes) and set(bounds) <= set(LADDER)


def _rung(release: Release, target: Target, names: Sequence[str]) -> Decision:
    return best_rule(release, target, names[:1], rivals=len(LADDER))


def _row(decision: Decision, flag: str, value: float) -> dict[str, Any]:
    return {
        "flags": f"--{flag}={value:g}",
        "certified": bool(decision.certificates),
        "coverage": decision.estimated_coverage,
        "referrals_per_1000": round(1000 * (1 - decision.estimated_coverage)),
        "risk": 1 - decision.estimated_accuracy,
        "class_errors": decision.estimated_class_errors,
    }
