"""What a target asks of each class: its stakes, its claims, and the test of each claim.

A rule is one step for each class. At step j, a class is answered where its lead is above
−`EDGES[j]`, or is ruled out where its lead is below `EDGES[j]`. Each claim gets an equal share of
β and certifies a set of steps. So all claims hold together, whichever certified rule is shipped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from tfdpsc.data.schema import class_indices
from tfdpsc.errors import InputError
from tfdpsc.privacy.report_text import FLOORS, certificate
from tfdpsc.selection import rate_tests
from tfdpsc.selection.noisy_counts import EDGES, STEPS, TOTAL, LeadCounts, Term
from tfdpsc.selection.rate_tests import Rate, Uncertified, above, share_below
from tfdpsc.selection.settings import Target

if TYPE_CHECKING:
    from tfdpsc.selection.release import Release

HALF = STEPS // 2  # Steps below this answer a class only where it is the likeliest.
OTHER_BETA_SHARE = 0.2
_OTHER_FLOOR = 4  # Standard deviations.
_PAIR_STRIDE = 5
_SET_STARTS = (-np.inf, -9.0)  # Log-odds. Few true classes are below the second.
# A calibrated model passes most clearly near the lead whose own chance of error is the bound. So
# most of β goes to these distances from it, and the rest evenly to all steps.
_STARTS = {1.2: 0.15, 0.3: 0.45, -0.5: 0.1}


@dataclasses.dataclass(frozen=True, eq=False)
class Stakes:
    """A target's costs and class shares, by class index.

    Attributes:
        shares: Of the inputs that the model will meet.
        weights: Those over the shares of the calibration records.
        error_costs: Of a wrong answer, by true class.
        reject_cost: Of passing an input to a person.
        mean_error_cost: Stands in where the counts do not tell the true classes apart.
    """

    shares: np.ndarray
    weights: np.ndarray
    error_costs: np.ndarray
    reject_cost: float
    mean_error_cost: float

    @classmethod
    def of(cls, target: Target, classes: Sequence[str], seen: np.ndarray) -> Stakes:
        """Completes the target from `seen`, the classes' shares of the calibration records.

        Raises:
            InputError: It names an unknown class, or its shares do not add up.
        """
        costs, shares = np.ones(len(classes)), np.zeros(len(classes))
        for flag, values in (("error_costs", costs), ("class_shares", shares)):
            for index, value in by_class(target, flag, classes).items():
                values[index] = value
        rest, is_open = 1 - shares.sum(), shares == 0
        if rest <= 0 if is_open.any() else abs(rest) > 0.001:
            raise InputError(
                f"class_shares add up to {shares.sum():g}. Make them add up to 1, or to less if a "
                "class is left out."
            )
        shares[is_open] = rest * seen[is_open] / seen[is_open].sum()
        # No answer costs more than the largest error, so at that price nothing is rejected.
        reject_cost = target.reject_cost or float(costs.max())
        return cls(shares, shares / seen, costs, reject_cost, float(shares @ costs))


def by_class(target: Target, flag: str, classes: Sequence[str]) -> dict[int, float]:
    """Returns the numbers that one of the target's flags gives, by class index.

    Raises:
        InputError: It names an unknown class, or one class twice.
    """
    numbers = target.numbers(flag)
    by_index = dict.fromkeys(range(len(classes)), numbers.pop(None)) if None in numbers else {}
    names = [str(name) for name in numbers]
    indices = class_indices(classes, names).tolist()
    for name, index in zip(names, indices, strict=True):
        if index < 0 or indices.count(index) > 1:
            raise InputError(
                f"{flag} names {name!r} twice, or it is none of the model's classes: "
                f"{', '.join(classes)}. Correct it, or declare it with --classes."
            )
        by_index[index] = numbers[name]
    return dict(sorted(by_index.items()))


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """One bound, with the rules that it is tested on.

    Attributes:
        kind: A certificate's kind.
        index: Its class, if it has one.
        bound: As the user gave it.
        rate: The error rate of each rule.
        pairs: For a risk with two classes, the two steps of each rule. Other rules are one step.
    """

    kind: str
    index: int | None
    bound: float
    rate: Rate
    pairs: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def error_bound(self) -> float:
        return 1 - self.bound if self.kind in FLOORS else self.bound

    def certified(self, parts: Sequence[LeadCounts], beta: float) -> np.ndarray:
        """Marks the rules for which the claim holds in each of these subgroups.

        A rule fails as soon as it fails in one, so the largest p-value needs no correction.
        """
        p_values = np.max([self.rate.p_values(part, self.error_bound) for part in parts], axis=0)
        levels = beta * self._weights(len(p_values))
        return rate_tests.with_fallback(levels, lambda index, level: p_values[index] <= level)

    def certified_at(self, shares: np.ndarray, counts: LeadCounts, beta: float) -> np.ndarray:
        """Marks the rules for which it holds where two classes have other shares than counted."""
        # The rate is at its worst where most of each class is below every edge.
        worst = [rate_tests.ceilings(counts, k, beta / 2) for k in range(2)]
        counts = LeadCounts(np.array([*worst, worst[0]]), 0.0).weighted(shares)
        return counts.value(self.rate.excess(self.error_bound)) < 0

    def _weights(self, count: int) -> np.ndarray:
        """Divides 1 among the rules. It reads the bound alone, and nothing of the release."""
        if self.kind == "class_risk":  # It can only rise, so the first failure ends the search.
            return np.eye(1, count)[0]
        if self.kind == "set_coverage":  # Noise in the far, empty bins must not end the search.
            return np.bincount(np.searchsorted(EDGES, _SET_STARTS), [0.2, 0.8], count)
        if count > STEPS:  # Pairs of steps, on a grid.
            return np.full(count, 1 / count)
        weights = np.full(count, (1 - sum(_STARTS.values())) / count)
        for distance, weight in _STARTS.items():
            step = np.searchsorted(EDGES, special.logit(self.error_bound) - distance)
            weights[min(int(step), count - 1)] += weight
        return weights

    def units_needed(self, noise: float, beta: float) -> int:
        """Returns how many records of its class and subgroup a model without errors needs."""
        stddev = LeadCounts(np.empty(0), noise).stddev(self.rate.excess(self.error_bound))
        level = beta * self._weights(len(stddev)).max()
        return rate_tests.units_needed(self.error_bound, level, float(np.median(stddev)))

    def described(self, classes: Sequence[str], subgroup: Mapping[str, str] | None) -> str:
        name = "" if self.index is None else f" for {classes[self.index]!r}"
        where = ' in the subgroup "{value}" of {column}'.format(**subgroup) if subgroup else ""
        return f"a {self.kind.replace('_', ' ')} of {self.bound:g}{name}{where}"


Certified = dict[Claim, np.ndarray]


def certify(
    release: Release, claims: Sequence[Claim], target: Target, rivals: int = 1
) -> tuple[Certified, list[dict[str, Any]]]:
    """Tests a target's claims in every subgroup, or on all records.

    The subgroup `other` is left out where the noise hides it, as an empty one would pass no test.
    That choice reads the release, so `other` keeps a share of β to itself either way.

    Returns:
        For each claim the marks of the rules that it holds for, and what such a rule promises.

    Raises:
        UnmetError: A claim holds for no rule.
    """
    beta = (1 - target.confidence) / rivals / max(len(claims), 1)
    subgroups: list[dict[str, str] | None] = [None]
    if claims and target.certify_by and release.subgroups:
        other = release.layouts[claims[0].rate.layout][-1]
        is_seen = other.value(other.everybody) > least_seen(other)
        subgroups = [*release.subgroups.each[: None if is_seen else -1]]

    def marks(claim: Claim) -> np.ndarray:
        if target.class_shares and claim.kind != "class_risk":  # That one holds at any shares.
            return claim.certified_at(release.stakes(target).shares, release.pooled["true"], beta)
        if subgroups == [None]:
            return claim.certified([release.pooled[claim.rate.layout]], beta)
        *named, other = release.layouts[claim.rate.layout]
        passed = claim.certified(named, beta * (1 - OTHER_BETA_SHARE))
        return passed & claim.certified([other], beta * OTHER_BETA_SHARE) if is_seen else passed

    def why_not(claim: Claim) -> str:
        """Names the subgroup that is furthest from passing, and the best bound that passes."""
        parts = release.layouts[claim.rate.layout][: len(subgroups)]
        p_values = [claim.rate.p_values(part, claim.error_bound).min() for part in parts]
        what = claim.described(release.classes, subgroups[np.argmax(p_values)])
        bounds = np.arange(1, 100) / 100
        passing = (
            f"The best that can is {bound:g}. "
            for bound in (bounds[::-1] if claim.kind in FLOORS else bounds)
            if marks(dataclasses.replace(claim, bound=float(bound))).any()
        )
        return (
            f"At confidence {target.confidence:g}, {what} cannot be certified. {next(passing, '')}"
            "Loosen the target, use more calibration records, or train a better model."
        )

    certified = {claim: marks(claim) for claim in claims}
    if failed := [claim for claim in claims if not certified[claim].any()]:
        raise Uncertified(lambda: why_not(failed[0]))
    classes: dict[int | None, str] = dict(enumerate(release.classes))
    return certified, [
        certificate(claim.kind, claim.bound, classes.get(claim.index), subgroup)
        for claim in claims
        for subgroup in subgroups
    ]


def claims_of(target: Target, classes: Sequence[str], layouts: Collection[str] = ()) -> list[Claim]:
    """Lists a target's claims about the answers, for a release that has these layouts.

    Raises:
        InputError: It names an unknown class.
    """
    steps, count = np.arange(STEPS), len(classes)
    claims = []
    for k, bound in by_class(target, "target_class_risk", classes).items():
        claims.append(Claim("class_risk", k, bound, share_below(k, steps)))
    for k, bound in by_class(target, "target_precision", classes).items():
        rate = binary_answers(k, steps) if count == 2 else top_answers(k, steps[:HALF])
        claims.append(Claim("precision", k, bound, rate))
    if (risk := target.target_risk) is None:
        return claims
    is_lopsided = bool(claims) or target.has_stakes
    if count > 2 or ("pooled" in layouts and not is_lopsided):
        return [*claims, Claim("risk", None, risk, top_answers(0, steps[:HALF], "pooled"))]
    pairs = (steps[: HALF + 1], np.minimum(steps[: HALF + 1], HALF - 1))
    if is_lopsided:  # Each class needs its own threshold, so all pairs on a coarser grid are tried.
        first, second = np.meshgrid(steps[::_PAIR_STRIDE], steps[_PAIR_STRIDE - 1 :: _PAIR_STRIDE])
        is_disjoint = first + second < STEPS
        pairs = (first[is_disjoint], second[is_disjoint])
    return [*claims, Claim("risk", None, risk, binary_rule(*pairs), pairs)]


def set_claims(target: Target, classes: Sequence[str]) -> list[Claim]:
    """Lists the claim about the candidates, if there is one (Angelopoulos et al., 2022).

    At step j, a class is a candidate where its log-odds are above `EDGES[j]`.
    """
    if (bound := target.target_set_coverage) is None:
        return []
    return [Claim("set_coverage", None, bound, set_rate(len(classes), np.arange(HALF)))]


def set_rate(num_classes: int, steps: Any) -> Rate:
    """The true classes that are no candidates."""
    if num_classes > 2:
        return share_below(0, steps, "set")
    return share_below(0, steps) + share_below(1, steps) + Rate("true", [(1, 2, TOTAL)], [])


def top_answers(k: int, steps: Any, layout: str = "answer") -> Rate:
    """The answers `k` in the `answer` layout; all answers, for 0 in the `pooled` one."""
    return Rate(layout, [(1, 2 * k, steps)], [(1, 2 * k + 1, steps)])


def binary_answers(k: int, steps: Any) -> Rate:
    """The answers `k` of two classes. A label outside both is wrong."""
    mirrored = STEPS - 1 - steps
    outside: list[Term] = above(2, mirrored) if k else [(1, 2, steps)]
    return Rate("true", [(1, 1 - k, steps), *outside], above(k, mirrored))


def binary_rule(first: Any, second: Any) -> Rate:
    """All answers of two classes, at these steps."""
    return binary_answers(0, first) + binary_answers(1, second)


def allowed_steps(certified: Certified, likeliest: np.ndarray, steps: int) -> np.ndarray:
    """Marks the steps at which each class may be answered, [classes, steps].

    Answering a class rules all others out. Where no claim limits it, it must be the likeliest,
    which it is up to its step in `likeliest`.
    """
    count = len(likeliest)
    allowed, is_limited = np.ones((count, steps), bool), np.zeros(count, bool)
    for claim, passed in certified.items():
        if claim.index is not None:
            answers = (np.arange(count) == claim.index) == (claim.kind == "precision")
            allowed[answers] &= passed[:steps]
            is_limited |= answers
    return allowed & (is_limited[:, None] | (np.arange(steps) <= likeliest[:, None]))


def least_seen(counts: LeadCounts) -> float:
    """Returns the noisy size up to which the subgroup `other` cannot be told from an empty one."""
    return max(_OTHER_FLOOR * float(counts.stddev(counts.everybody)), 0.5)
