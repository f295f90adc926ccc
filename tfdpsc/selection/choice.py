"""The choice of a rule for a target, and the operating points that a release offers. All is free.

Whoever sees several certified rules and picks one has made a search. So the options are a public
ladder of bounds, and each rung is tested at an equal part of 1 − confidence. All of their
certificates hold together, whichever is picked. The target that the release was made for was set
before anything was seen, so it keeps the whole level.
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.selection import claims, population, rate_tests, recalibration
from tfdpsc.selection.claims import OTHER_BETA_SHARE
from tfdpsc.selection.noisy_counts import EDGES, LeadCounts, num_rows
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, layout_shares, rule_for
from tfdpsc.selection.settings import RULE_FLAGS, Target, logits_of, method_of

_LOG = logging.getLogger(__name__)
LADDER = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_COVERAGES = (0.5, 0.8, 1.0)
_LEAST_COVERAGE = 0.05
_FEWEST_ROWS = 2
_MOST_NAMED = 5


def require_enough(target: Target, records: Records, schema: Schema, noise: float) -> None:
    """Refuses, before any spend, a target that even a model without errors would often miss.

    It reads the exact calibration `records`. So it speaks to their owner only, and changes nothing.
    `noise` is the noise multiplier of the whole release.

    Raises:
        InputError: The target names an unknown class or column.
        UnmetError: With the classes and subgroups that are too small, and the records they need.
    """
    assert records.labels is not None
    classes, labels = schema.classes, schema.label_indices(records.labels)
    claims.Stakes.of(target, classes, np.ones(len(classes)))
    noises = {name: noise / s**0.5 for name, s in layout_shares(target, len(classes)).items()}
    chances = population.chances(records, target, noise)
    of_answers, lacks = claims.claims_of(target, classes, noises), {}
    if rule_for(target, len(classes)).READS_SCORE:
        rate_tests.require_enough_rows(target, chances.sum(), noise)
        of_answers = []
    for wanted in filter(None, (of_answers, claims.set_claims(target, classes))):
        beta, layout = (1 - target.confidence) / len(wanted), wanted[0].rate.layout
        # Each subgroup, with its level and each record's chance to count in it.
        parts: list[tuple[dict[str, str] | None, float, np.ndarray]] = [(None, beta, chances)]
        if target.certify_by:
            division = population.Subgroups.parse(target.certify_by, schema)
            indices, level = division.indices(records, schema), beta * (1 - OTHER_BETA_SHARE)
            parts = [(one, level, chances * (indices == i)) for i, one in enumerate(division.each)]
            other, _, counted = parts.pop()
            empty = LeadCounts(np.zeros((num_rows(layout, len(classes)), 0)), noises[layout])
            if counted.sum() >= claims.least_seen(empty) / 2:
                parts.append((other, beta * OTHER_BETA_SHARE, counted))
            elif counted.any():
                _LOG.warning("Inputs in no listed subgroup are too few to get a certificate.")
        for claim, (subgroup, level, counted) in itertools.product(wanted, parts):
            size = (counted if claim.index is None else counted[labels == claim.index]).sum()
            if size < (needed := claim.units_needed(noises[claim.rate.layout], level)):
                what = claim.described(classes, subgroup)
                lacks[f"{what} needs about {needed:,} and has {size:,.0f}"] = size / needed
    if lacks:
        worst = sorted(lacks, key=lacks.__getitem__)[:_MOST_NAMED]
        cure = " count people with --certify_per=person," * population.counts_rows(target, records)
        raise UnmetError(
            f"There are too few calibration records at confidence {target.confidence:g}, even for "
            f"a model that makes no errors: {'; '.join(worst)}. Loosen the target, name fewer "
            f"classes or subgroups,{cure} or raise --calibration_fraction or --epsilon."
        )


def choose(release: Release, target: Target, names: Sequence[str]) -> Decision:
    """Returns the option that the target selects or, if it is none, what `best_rule` does."""
    if _is_on_ladder(release, target):
        with contextlib.suppress(UnmetError):
            return best_rule(release, target, names[:1], len(LADDER))
    return best_rule(release, target, names)


def best_rule(release: Release, target: Target, names: Sequence[str], rivals: int = 1) -> Decision:
    """Chooses the rule that meets the target, its probabilities and its candidates.

    Args:
        names: The scores that may be used, as `MethodChoice.eligible` lists them.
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
    stakes = release.stakes(target) if target.has_stakes else None
    offsets = np.log(stakes.weights) if stakes and target.class_shares else np.zeros(2)
    if stakes and target.has_costs:
        fields["costs"] = {"errors": stakes.error_costs.tolist(), "reject": stakes.reject_cost}
    if stakes and target.class_shares:
        fields["class_shares"] = dict(zip(classes, stakes.shares.tolist(), strict=True))
    if logits_of(score, scores) == scores[0]:  # Only those were counted.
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
        method=method_of(score),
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
                rows.append(_row(best_rule(release, rung, names[:1], len(LADDER)), flag, bound))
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


def _row(decision: Decision, flag: str, value: float) -> dict[str, Any]:
    return {
        "flags": f"--{flag}={value:g}",
        "certified": bool(decision.certificates),
        "coverage": decision.estimated_coverage,
        "referrals_per_1000": round(1000 * (1 - decision.estimated_coverage)),
        "risk": 1 - decision.estimated_accuracy,
        "class_errors": decision.estimated_class_errors,
    }
