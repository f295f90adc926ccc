"""Chooses a threshold for each class from the released leads. This costs no privacy."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.certificates import certificate
from tfdpsc.selection import claims
from tfdpsc.selection.candidates import method_of
from tfdpsc.selection.claims import HALF, Claim
from tfdpsc.selection.decision import LEAD_THRESHOLD, Decision
from tfdpsc.selection.lead_counts import EDGES, STEPS, TOTAL, LeadCounts, LeadRelease, merged
from tfdpsc.selection.noisy_counts import rising
from tfdpsc.selection.rate_tests import Rate
from tfdpsc.selection.settings import Target

Certified = dict[Claim, np.ndarray]


class _Choice(NamedTuple):
    """A kind of rule, each class's threshold, and the counts that estimate what it does."""

    rule: str
    thresholds: np.ndarray
    coverage: float
    counts: LeadCounts
    rate: Rate


def choose(release: LeadRelease, score: str, target: Target) -> Decision:
    """Returns the rule that answers most among those for which all the target's claims hold.

    Args:
        score: The name of the score whose logits the leads come from.

    Raises:
        UnmetError: There is no such rule.
    """
    wanted = claims.claims_of(target, release.classes, release.layouts)
    tester = _Tester(release, wanted[0].layout, target, (1 - target.confidence) / len(wanted))
    certified = {claim: tester.certified(claim) for claim in wanted}
    if failed := [claim for claim in wanted if not certified[claim].any()]:
        more = f" {len(failed) - 1} more of the targets fail too." if failed[1:] else ""
        raise UnmetError(tester.why_not(failed[0]) + more)
    pooled = {layout: merged(parts) for layout, parts in release.layouts.items()}
    count = len(release.classes)
    if count == 2 and wanted[0].layout == "true":
        choice = _for_two(certified, pooled["true"])
    elif all(claim.kind == "class_risk" for claim in wanted):
        choice = _ruling_out(certified, count, pooled["true"], pooled["rival"])
    else:
        choice = _ruling_in(certified, count, pooled)
    size = max(choice.coverage * choice.counts.value(claims.everybody(choice.counts)), 1.0)
    division = release.subgroups if target.certify_by else None
    return Decision(
        method=method_of(score),
        score=score,
        threshold=LEAD_THRESHOLD,
        target_coverage=None,
        target_risk=target.target_risk,
        confidence=target.confidence,
        estimated_coverage=choice.coverage,
        estimated_accuracy=float(np.clip(1 - choice.counts.value(choice.rate.wrong) / size, 0, 1)),
        accuracy_stddev=float(choice.counts.stddev(choice.rate.wrong) / size),
        certificates=[
            certificate(c.kind, c.bound, None if c.index is None else release.classes[c.index], s)
            for c in wanted
            for s in tester.subgroups
        ],
        rule=choice.rule,
        class_thresholds=choice.thresholds.tolist(),
        subgroups=dataclasses.asdict(division) if division else None,
    )


class _Tester:
    """Tests claims in every subgroup, or on all records.

    The subgroup `other` is left out where the noise hides it, as an empty one would pass no test.
    That choice reads the release, so `other` keeps a share of β to itself either way.
    """

    def __init__(self, release: LeadRelease, layout: str, target: Target, beta: float) -> None:
        self._release, self._beta, self._confidence = release, beta, target.confidence
        self.subgroups: Sequence[dict[str, str] | None] = [None]
        if target.certify_by and (division := release.subgroups):
            other = release.layouts[layout][-1]
            is_seen = other.value(claims.everybody(other)) > claims.least_seen(other)
            names = division.names if is_seen else division.names[:-1]
            self.subgroups = [{"column": division.column, "value": name} for name in names]

    def certified(self, claim: Claim) -> np.ndarray:
        parts, betas = self._parts(claim)
        named = max(len(self._release.layouts[claim.layout]) - 1, 1)
        found = claim.certified(parts[:named], betas[0])
        return found & claim.certified(parts[named:], betas[-1]) if parts[named:] else found

    def why_not(self, claim: Claim) -> str:
        """Names the subgroup that is furthest from passing, and the best bound that passes."""
        parts, betas = self._parts(claim)
        worst = int(np.argmax([claim.rate.p_values(p, claim.error_bound).min() for p in parts]))
        part, subgroup = parts[worst], self.subgroups[worst]
        where = ' in the subgroup "{value}" of {column}'.format(**subgroup) if subgroup else ""
        message = (
            f"At confidence {self._confidence:g}, {claim.described(self._release.classes)} cannot "
            f"be certified{where}. "
        )
        bounds = np.arange(1, 100) / 100
        for bound in bounds[::-1] if claim.kind == "precision" else bounds:
            if self.certified(dataclasses.replace(claim, bound=float(bound))).any():
                message += f"The best that can is {bound:g}. "
                if (bound > claim.bound) == (claim.kind == "precision"):
                    message += "It is stricter, and passes because the noise happens to favour it. "
                break
        size = max(float(np.max(part.value(claim.rate.units))), 0)
        if claim.layout == "true" and claim.index is not None:
            size = max(part.totals[claim.index, TOTAL], 0)
        needed = claim.units_needed(part.noise, betas[worst])
        cure = "calibrate on more" if size < 2 * needed else "train a better model"
        return message + (
            f"A model without errors would need about {needed:,} such calibration records, and "
            f"there are about {size:,.0f}. Loosen the target, or {cure}."
        )

    def _parts(self, claim: Claim) -> tuple[Sequence[LeadCounts], list[float]]:
        parts = self._release.layouts[claim.layout]
        if self.subgroups == [None]:
            return [merged(parts)], [self._beta]
        count = len(self.subgroups)
        return parts[:count], claims.subgroup_betas(self._beta, len(parts))[:count]


def _allowed(certified: Certified, count: int, steps: int) -> np.ndarray:
    """Marks the steps at which each class may be answered, [classes, steps].

    Answering a class rules all others out. Where no claim limits it, it must be the likeliest.
    """
    allowed, is_limited = np.ones((count, steps), bool), np.zeros(count, bool)
    for claim, passed in certified.items():
        if claim.index is not None:
            answers = (np.arange(count) == claim.index) == (claim.kind == "precision")
            allowed[answers] &= passed[:steps]
            is_limited |= answers
    allowed[~is_limited, HALF + 1 :] = False
    return allowed


def _for_two(certified: Certified, counts: LeadCounts) -> _Choice:
    """Takes the most coverage and, among rules that answer everything, the best mean recall."""
    allowed, steps = _allowed(certified, 2, STEPS), np.arange(STEPS)
    is_pair = np.outer(*allowed) & (steps[:, None] + steps < STEPS)
    for claim, passed in certified.items():
        if claim.pairs:
            has_low_risk = np.zeros_like(is_pair)
            has_low_risk[claim.pairs] = passed
            is_pair &= has_low_risk
    _require_any(is_pair.any())
    pairs = np.nonzero(is_pair)
    coverage, recall = np.zeros((2, len(pairs[0])))
    size = max(counts.value(claims.everybody(counts)), 1)
    for k in range(2):
        answers = claims.binary_answers(k, steps)
        coverage += rising(counts.value(answers.units))[pairs[k]] / size
        recall += rising(counts.value(answers.right))[pairs[k]] / max(counts.totals[k, TOTAL], 1)
    gaps = STEPS - 1 - pairs[0] - pairs[1]
    merit = coverage - 1e-9 * gaps if gaps.all() else np.where(gaps, -1, recall)
    best = int(np.argmax(merit))
    chosen = [pairs[0][best], pairs[1][best]]
    share = min(float(coverage[best]), 1.0) if gaps[best] else 1.0
    return _Choice("rule_in", -EDGES[chosen], share, counts, claims.binary_rule(*chosen))


def _ruling_out(certified: Certified, count: int, true: LeadCounts, rival: LeadCounts) -> _Choice:
    """Label-conditional sets (Sadinle, Lei and Wasserman, 2019), for class risks alone."""
    steps = np.full(count, HALF - 1)
    for claim, passed in certified.items():
        steps[claim.index] = passed.sum() - 1
    # Both estimates are rough: a third class may be left too, and not every miss is answered.
    ruled_out = rival.value([(1, k, step) for k, step in enumerate(steps)])
    coverage = float(np.clip(ruled_out / max(rival.value(claims.everybody(rival)), 1), 0, 1))
    missed = Rate([(1, k, min(step, HALF)) for k, step in enumerate(steps)], [])
    return _Choice("rule_out", EDGES[steps], coverage, true, missed)


def _ruling_in(certified: Certified, count: int, pooled: dict[str, LeadCounts]) -> _Choice:
    """Answers the likeliest class. An overall risk needs one threshold for them all."""
    allowed = _allowed(certified, count, HALF)
    risks = [passed for claim, passed in certified.items() if claim.kind == "risk"]
    if risks:
        allowed[:] = allowed.all(axis=0) & risks[0]
    _require_any(allowed.any(axis=1).all())
    steps = HALF - 1 - allowed[:, ::-1].argmax(axis=1)
    counts = pooled["pooled" if risks else "answer"]
    each = [claims.top_answers(k, steps[k]) for k in range(len(counts.totals) // 2)]
    rate = Rate([t for one in each for t in one.wrong], [t for one in each for t in one.right])
    coverage = counts.value(rate.units) / max(counts.value(claims.everybody(counts)), 1)
    return _Choice("rule_in", -EDGES[steps], float(np.clip(coverage, 0, 1)), counts, rate)


def _require_any(is_found: bool | np.bool_) -> None:
    if not is_found:
        raise UnmetError(
            "Each target can be certified, but no one rule meets them all. Loosen one, or leave "
            "it out."
        )
